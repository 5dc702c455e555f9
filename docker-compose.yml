# docker compose up --detach --build --wait --scale scheduler=3
# See docs/deployment.md. The servers have generated passwords, and every port is published on loopback only.
name: dunnage

x-environment: &environment
  DUNNAGE_NATS_URL: nats://nats:4222
  DUNNAGE_REDIS_URL: redis://redis:6379
  DUNNAGE_DATA: /run/dunnage
  DUNNAGE_HTTP: 0.0.0.0:8480
  DUNNAGE_LOG_LEVEL: ${DUNNAGE_LOG_LEVEL:-}

x-worker: &worker
  build: {context: ., dockerfile: infra/Dockerfile}
  entrypoint: [dunnage, --config, /etc/dunnage/settings.yaml]
  environment: *environment
  volumes:
    - type: bind
      source: ${DUNNAGE_SETTINGS:-./infra/compose/settings.yaml}
      target: /etc/dunnage/settings.yaml
      read_only: true
    - credentials:/run/dunnage:ro
  depends_on:
    nats: {condition: service_healthy}
    redis: {condition: service_healthy}
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - >-
        import http.client; worker = http.client.HTTPConnection('127.0.0.1:8480');
        worker.request('GET', '/readyz'); answer = worker.getresponse();
        print(answer.read().decode()); raise SystemExit(answer.status != 200)
    interval: 10s
    timeout: 8s
    # Every worker loads the whole fleet first. The first good answer ends the wait.
    start_period: 10m
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Makes the servers' passwords once, and leaves their addresses in dunnage-data for commands on the host.
  credentials:
    build: {context: ., dockerfile: infra/Dockerfile}
    entrypoint: [python, -m, dunnage.cli.compose]
    command:
      - --shared=/run/dunnage
      - --host-data=/mnt/host
      - --owner-of=/mnt/owned
      - --nats-port=${DUNNAGE_NATS_PORT:-4222}
      - --redis-port=${DUNNAGE_REDIS_PORT:-6379}
    environment: *environment
    volumes: ["credentials:/run/dunnage", "./dunnage-data:/mnt/host", "./docker-compose.yml:/mnt/owned:ro"]
    user: "0:0"
    network_mode: none
    read_only: true
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    security_opt: ["no-new-privileges:true"]

  nats:
    image: nats:2.15-alpine
    command: [nats-server, --config, /run/dunnage/nats.conf, --addr, 0.0.0.0, --port, "4222", --http_port, "8222", --jetstream, --store_dir, /data]
    ports: ["127.0.0.1:${DUNNAGE_NATS_PORT:-4222}:4222"]
    volumes: ["nats:/data", "credentials:/run/dunnage:ro"]
    depends_on:
      credentials: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

  redis:
    image: redis:7.2-alpine
    command: [redis-server, /run/dunnage/redis.conf, --bind, 0.0.0.0, --port, "6379", --dir, /data, --appendonly, "yes", --save, ""]
    ports: ["127.0.0.1:${DUNNAGE_REDIS_PORT:-6379}:6379"]
    volumes: ["redis:/data", "credentials:/run/dunnage:ro"]
    depends_on:
      credentials: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, sh, -c, "REDISCLI_AUTH=$$(cat /run/dunnage/redis-password) exec redis-cli -e -p 6379 ping"]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

  ledger: {<<: *worker, command: [run, ledger]}
  watcher: {<<: *worker, command: [run, watcher]}
  scheduler: {<<: *worker, command: [run, scheduler]}
  descheduler: {<<: *worker, command: [run, descheduler]}
  overcommit: {<<: *worker, command: [run, overcommit]}
  packleft: {<<: *worker, command: [run, packleft]}
  autoscaler: {<<: *worker, command: [run, autoscaler]}
  actuator: {<<: *worker, command: [run, actuator]}
  api:
    <<: *worker
    command: [run, api]
    environment:
      <<: *environment
      # Inside its container it listens beyond loopback. To be called by another name than localhost, it needs a token.
      DUNNAGE_API_OPEN: localhost
      DUNNAGE_API_TOKEN: ${DUNNAGE_API_TOKEN:-}
    # To scale this service, give a range: DUNNAGE_API_PORT=8480-8482.
    ports: ["127.0.0.1:${DUNNAGE_API_PORT:-8480}:8480"]

volumes:
  credentials:
  nats:
  redis:
