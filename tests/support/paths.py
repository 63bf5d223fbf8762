from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored" / "1"
TRAINED = ROOT / "tests" / "stored" / "trained"
