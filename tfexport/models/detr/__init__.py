"""The detectors of the Transformers library: DETR, RT-DETR and v2, D-FINE, RF-DETR and their kin."""
