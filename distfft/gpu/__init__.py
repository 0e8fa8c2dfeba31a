"""The GPU core, written once for AMD and NVIDIA. `vendor.py` lists what each of them supplies."""
