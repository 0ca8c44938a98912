version: 1
mocks:
  - {host: plain.test}
  - {host: mock.test, port: 8080, method: GET, path: /text, status: 201, headers: {X-Sample: "1"}, body: hello}
  - {host: mock.test, ports: [443], path: /json, json: {a: [1, 2.5, null, é]}}
  - {host: mock.test, path: /file, file: ./reply.txt}
  - host: mock.test
    path: /guarded
    match: {query: {q: [a, b]}, headers: {Accept: text/plain}, json: {kind: x}}
    require_credential: forge
    ask: true
    faults: [{status: 500, rate: 1%}]
  - {host: mock.test, path: /template, template: "{{ request.method }}"}
  - host: mock.test
    path: /events
    events: [one, {data: two, event: tick, id: "2", delay: 10ms}, {json: {n: 3}}]
  - host: mock.test
    path: /sequence
    sequence: [{status: 503}, {json: {ok: true}, headers: {X-Try: "2"}}, {file: ./reply.txt}]
  - {host: mock.test, path: /tickets, collection: {items: [{id: 1}]}}
  - {host: mock.test, path: /v2/tickets, collection: tickets}
  - {host: mock.test, path: /items, collection: {name: things, file: ./items.json, id_field: key}}
  - {host: mock.test, path: /handler, handler: "handler.py:handle"}
  - {host: mock.test, path: /timed, handler: {run: "handler.py:handle", timeout: 2s}}
  - {host: local.test, forward: "127.0.0.1:8000"}
credentials:
  - {name: forge, kind: github, env: FORGE_TOKEN, use_at: [mock.test]}
replay: {file: ./recording.har, ignore_query: [nonce], ignore_body: true}
