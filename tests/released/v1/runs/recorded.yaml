version: 1
network: {allow: [api.example.test]}
