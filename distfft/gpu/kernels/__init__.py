"""Generated device code: C++ that both NVRTC and hiprtc compile, and the arguments that go with it."""
