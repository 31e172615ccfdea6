"""Running kernels on this machine's CPU: the loader, the thread pool and the call path."""
