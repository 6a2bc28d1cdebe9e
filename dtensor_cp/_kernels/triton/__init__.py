"""Our Triton kernels. Their sources, ``*_kernels.py``, are imported when one is first launched."""
