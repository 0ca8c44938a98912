version: 1
setup: {allow: []}
