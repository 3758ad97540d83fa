# Four banks, each with a Besu validator and a node, and a hub. It has never been started:
# docs/operations.md says what was checked, and how to fill the directory that SITE names.
#
# A node shares its validator's network namespace, so the chain's RPC port stays on loopback.
name: fedledger

x-unprivileged: &unprivileged
  user: "${SITE_USER:-1000:1000}"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-validator: &validator
  <<: *unprivileged
  image: hyperledger/besu:26.12.1
  restart: unless-stopped
  working_dir: /network
  environment:
    # The image sets 0.0.0.0, and an environment variable overrides the configuration file.
    BESU_RPC_HTTP_HOST: 127.0.0.1

x-network-files: &network-files
  type: bind
  source: "${SITE:?Set SITE to the directory with the keys and the data}/network"
  target: /network
  read_only: true

x-fedledger: &fedledger
  <<: *unprivileged
  build: { context: .., dockerfile: deploy/Dockerfile }
  read_only: true
  tmpfs: [/tmp]

x-service: &service
  <<: *fedledger
  restart: unless-stopped
  environment:
    FEDLEDGER_CA: /run/secrets/ca.pem
    FEDLEDGER_TLS_CERTIFICATE: /run/secrets/tls.pem
    FEDLEDGER_TLS_KEY: /run/secrets/tls.key

x-node: &node
  <<: *service
  command: node --dir /data --password-file /run/secrets/password --host 0.0.0.0 --port 8700

services:
  validator-north:
    <<: *validator
    command: --config-file=besu-north.toml --data-path=/data --node-private-key-file=/run/secrets/key
    networks: { consortium: { ipv4_address: 172.29.0.11, aliases: [hub] } }
    ports: ["127.0.0.1:8701:8700"]
    volumes: [*network-files, "${SITE}/north/besu:/data"]
    secrets: [{ source: north-validator, target: key }]

  north:
    <<: *node
    network_mode: service:validator-north
    depends_on: { validator-north: { condition: service_healthy, restart: true } }
    volumes: ["${SITE}/north/node:/data"]
    secrets:
      - { source: ca, target: ca.pem }
      - { source: north-certificate, target: tls.pem }
      - { source: north-key, target: tls.key }
      - { source: north-password, target: password }

  validator-south:
    <<: *validator
    command: --config-file=besu-south.toml --data-path=/data --node-private-key-file=/run/secrets/key
    networks: { consortium: { ipv4_address: 172.29.0.12 } }
    ports: ["127.0.0.1:8702:8700"]
    volumes: [*network-files, "${SITE}/south/besu:/data"]
    secrets: [{ source: south-validator, target: key }]

  south:
    <<: *node
    network_mode: service:validator-south
    depends_on: { validator-south: { condition: service_healthy, restart: true } }
    volumes: ["${SITE}/south/node:/data"]
    secrets:
      - { source: ca, target: ca.pem }
      - { source: south-certificate, target: tls.pem }
      - { source: south-key, target: tls.key }
      - { source: south-password, target: password }

  validator-east:
    <<: *validator
    command: --config-file=besu-east.toml --data-path=/data --node-private-key-file=/run/secrets/key
    networks: { consortium: { ipv4_address: 172.29.0.13 } }
    ports: ["127.0.0.1:8703:8700"]
    volumes: [*network-files, "${SITE}/east/besu:/data"]
    secrets: [{ source: east-validator, target: key }]

  east:
    <<: *node
    network_mode: service:validator-east
    depends_on: { validator-east: { condition: service_healthy, restart: true } }
    volumes: ["${SITE}/east/node:/data"]
    secrets:
      - { source: ca, target: ca.pem }
      - { source: east-certificate, target: tls.pem }
      - { source: east-key, target: tls.key }
      - { source: east-password, target: password }

  validator-west:
    <<: *validator
    command: --config-file=besu-west.toml --data-path=/data --node-private-key-file=/run/secrets/key
    networks: { consortium: { ipv4_address: 172.29.0.14 } }
    ports: ["127.0.0.1:8704:8700"]
    volumes: [*network-files, "${SITE}/west/besu:/data"]
    secrets: [{ source: west-validator, target: key }]

  west:
    <<: *node
    network_mode: service:validator-west
    depends_on: { validator-west: { condition: service_healthy, restart: true } }
    volumes: ["${SITE}/west/node:/data"]
    secrets:
      - { source: ca, target: ca.pem }
      - { source: west-certificate, target: tls.pem }
      - { source: west-key, target: tls.key }
      - { source: west-password, target: password }

  hub:
    <<: *service
    command: hub --consortium /data/consortium.json --dir /data --host 0.0.0.0 --port 8600
    network_mode: service:validator-north
    depends_on: { validator-north: { condition: service_healthy, restart: true } }
    volumes: ["${SITE}/hub/node:/data"]
    secrets:
      - { source: ca, target: ca.pem }
      - { source: hub-certificate, target: tls.pem }
      - { source: hub-key, target: tls.key }

  found:
    <<: *fedledger
    profiles: [once]
    command: >-
      deploy north.card south.card east.card west.card --hub-card hub.card
      --rpc http://127.0.0.1:8545 --hub-url https://hub:8600
    network_mode: service:validator-north
    depends_on: { validator-north: { condition: service_healthy, restart: true } }
    volumes: ["${SITE}/cards:/data"]

networks:
  consortium:
    ipam: { config: [{ subnet: 172.29.0.0/24 }] }

secrets:
  ca: { file: "${SITE}/ca.pem" }
  hub-certificate: { file: "${SITE}/hub/tls.pem" }
  hub-key: { file: "${SITE}/hub/tls.key" }
  north-certificate: { file: "${SITE}/north/tls.pem" }
  north-key: { file: "${SITE}/north/tls.key" }
  north-password: { file: "${SITE}/north/password" }
  north-validator: { file: "${SITE}/north/validator.key" }
  south-certificate: { file: "${SITE}/south/tls.pem" }
  south-key: { file: "${SITE}/south/tls.key" }
  south-password: { file: "${SITE}/south/password" }
  south-validator: { file: "${SITE}/south/validator.key" }
  east-certificate: { file: "${SITE}/east/tls.pem" }
  east-key: { file: "${SITE}/east/tls.key" }
  east-password: { file: "${SITE}/east/password" }
  east-validator: { file: "${SITE}/east/validator.key" }
  west-certificate: { file: "${SITE}/west/tls.pem" }
  west-key: { file: "${SITE}/west/tls.key" }
  west-password: { file: "${SITE}/west/password" }
  west-validator: { file: "${SITE}/west/validator.key" }
