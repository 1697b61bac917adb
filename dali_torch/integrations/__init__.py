"""All that knows another library's internals, or looks at a stack frame."""
