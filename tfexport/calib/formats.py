"""The two eight-bit number formats."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tfexport.export.graph import Array
from tfexport.options import EightBit

LEAST_SCALE = float(np.finfo(np.float16).smallest_normal)  # below it, FP16 scales lose their precision


@dataclass(frozen=True)
class Format:
    dtype: ir.DataType
    largest: int
    uniform: bool  # whether its numbers are evenly spaced

    def round(self, values: Array) -> Array:
        return (np.rint(values) if self.uniform else values).clip(-self.largest, self.largest).astype(self.dtype.numpy())

    def spacing(self, magnitudes: Array) -> Array:
        """The distance between neighbouring numbers there. E4M3 has three bits of mantissa, down to 2**-6."""
        if self.uniform:
            return np.ones_like(magnitudes)
        return np.asarray(2 ** (np.floor(np.log2(magnitudes.clip(2**-6, self.largest))) - 3))

    def quantize_rows(self, weight: Array) -> tuple[Array, Array]:
        """Eight-bit [outputs, inputs, taps] weights, and an FP16 scale for each output."""
        scales = (np.abs(weight).max(axis=(1, 2)) / self.largest).clip(LEAST_SCALE).astype(np.float16)
        exact = weight / scales[:, None, None].astype(np.float32)
        if not Q[0]: return self.round(exact), scales
        rounded, carried = np.empty(exact.shape, self.dtype.numpy()), np.zeros(exact.shape[:2], np.float32)
        if Q[0]==1:
            order=[0,1,2,5,4,3,6,7,8] if exact.shape[2]==9 else range(exact.shape[2])
            for tap in order:
                wanted = exact[:, :, tap] + Q[1]*carried
                rounded[:, :, tap] = self.round(wanted)
                carried = wanted - rounded[:, :, tap].astype(np.float32)
            return rounded, scales
        if Q[0]==2:
            r=np.rint(exact); e=exact-r; k=np.rint(e.sum(2,keepdims=True)); s=np.sign(k)
            rank=np.argsort(np.argsort(-e*s,axis=2),axis=2)
            return self.round(r+s*(rank<np.abs(k))), scales
Q=[0,1]


FORMATS: dict[EightBit, Format] = {
    "int8": Format(ir.DataType.INT8, 127, uniform=True),
    "fp8": Format(ir.DataType.FLOAT8E4M3FN, 448, uniform=False),
}
