"""The implementation of jaxops. Nothing here is public: use the names in `jaxops` itself."""
