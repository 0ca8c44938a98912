version: 1
sandbox: {backend: docker, build: ./image}
