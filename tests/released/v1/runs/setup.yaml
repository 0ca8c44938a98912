version: 1
sandbox: {workspace: ./fixture, env: {MODE: test}, mounts: [{source: ./data, target: /data}]}
setup: {run: echo built > built, allow: [index.test], deny: [other.test]}
