version: 1
sandbox: {backend: docker, image: "sample:1", runtime: runsc}
