version: 1
network:
  allow:
    - shop.test
    - "*.cdn.test"
    - bücher.test:8443
    - 192.0.2.9
    - {host: api.test, port: 443, method: GET, path: /v1/*}
    - {host: api.test, ports: [80, 8080], methods: [POST, PUT], paths: [/v2/**, /a%2Fb, /Café]}
    - {host: inner.test, addresses: [10.1.0.0/16], on_leak: pass, ask: true}
    - {host: db.test, protocol: tcp, ports: [5432]}
    - {host: slow.test, protocol: http, on_leak: kill, budget: {requests: 10, rate: 5/s, bytes_sent: 1MiB}}
    - host: flaky.test
      faults:
        - {delay: 1s}
        - {delay: [1s, 2s], rate: 0.5}
        - {status: 503, rate: 10%}
        - {reset: true}
        - {cut: true}
        - {cut: 1KiB}
    - {host: index.test, preset: python-index, deny_packages: [Some_Package]}
    - {host: npm.test, preset: npm-registry, deny_packages: ["@scope/name"]}
    - {host: apt.test, preset: apt-mirror}
    - {host: cargo.test, preset: cargo-registry}
    - {host: git.test, preset: git-fetch, repos: [org/project]}
    - {host: model.test, preset: model-api, tools: [web_search]}
  deny:
    - bad.cdn.test
    - {host: shop.test, ports: [443], methods: [DELETE], paths: [/admin/**], severity: critical}
    - {host: noise.test, severity: notice}
    - {host: quiet.test, severity: info}
  on_deny: refuse
  budget: {requests: 1000, rate: 100/m}
  idle_timeout: 5m
  ask_timeout: 30s
  upstream:
    extra_ca: ./ca.pem
    proxy: http://proxy.test:3128
    proxy_auth_from_env: SAMPLE_PROXY_AUTH
    resolve: proxy
credentials:
  - {name: cloud, kind: aws, file: ~/.aws/credentials}
  - {name: forge, kind: github, env: FORGE_TOKEN, use_at: [api.test]}
  - {name: first-model, kind: openai, env: FIRST_KEY, file: key.txt}
  - {name: second-model, kind: anthropic, env: SECOND_KEY, use_at: [model.test], real_from_env: SAMPLE_KEY}
  - {name: chat, kind: slack, env: CHAT_TOKEN}
  - {name: payments, kind: stripe, env: PAYMENTS_KEY}
  - {name: database, kind: database-url, env: DATABASE_URL}
  - {name: login, kind: ssh-key, file: ~/.ssh/id_ed25519}
