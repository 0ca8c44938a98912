services:
  default:
    build: {context: ./image, dockerfile: Other.dockerfile, args: {A: "1"}, target: base, network: none}
    entrypoint: [sh, -c]
    command: sleep 100
    working_dir: /app
    user: agent
    tty: true
    environment: {MODE: test}
    env_file: service.env
    cpus: 1.5
    mem_limit: 256m
    pids_limit: 64
    tmpfs: ["/scratch:size=1m"]
    volumes: ["./data:/data:ro", "shared:/shared", /own]
    depends_on:
      db: {condition: service_healthy}
      seed: {condition: service_completed_successfully}
    links: ["cache:memo"]
  db:
    image: sample:1
    hostname: database
    expose: [5432, 53/udp]
    restart: always
    volumes: ["shared:/shared:ro"]
    healthcheck: {test: "true", interval: 1s, timeout: 2s, retries: 3, start_period: 4s}
  seed:
    build: ./image
    restart: on-failure
  cache:
    image: sample:1
    healthcheck: {disable: true}
volumes:
  shared:
x-tightbox:
  sandbox: {limits: {time: 5m, output: 1MiB}}
  mocks: [{host: mock.test, body: hello}]
  credentials: [{name: forge, kind: github, env: FORGE_TOKEN}]
