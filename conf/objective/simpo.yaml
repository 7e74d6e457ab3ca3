name: simpo
