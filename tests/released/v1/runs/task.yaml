version: 1
name: sample
sandbox:
  workspace: ./fixture
  env: {MODE: test}
  mounts: [{source: ./data, target: /data}]
mocks: [{host: mock.test, body: hello}]
credentials: [{name: database, kind: database-url, env: DATABASE_URL}]
artifacts: [out.txt]
grader: {run: echo 1, source: ./grader}
