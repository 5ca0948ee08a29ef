# An agent on an internal network, whose only neighbour is the gateway. Needs Docker Engine 28 or later.
#   docker compose run --rm agent
name: outgate

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-build: &build {context: ../.., dockerfile: deploy/Containerfile}

services:
  gateway:
    <<: *confined
    build: *build
    command: [serve, --config, /config/serve.yaml]
    volumes:
      - ./config:/config:ro # the directory, so that a saved policy is seen and reloaded
      - state:/var/lib/outgate
    networks:
      outside: {}
      sandbox: {ipv4_address: 172.30.0.2}
    sysctls:
      net.ipv4.ip_unprivileged_port_start: 53
      net.ipv4.ip_forward: 0
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:9080/readyz')"]
      interval: 5s
      start_period: 60s
    stop_grace_period: 40s
    restart: unless-stopped

  # Copies out the roots that the agent must trust, so that it never sees the state directory and its keys.
  trust:
    <<: *confined
    build: *build
    entrypoint: [sh, -ec, 'eval "$$(outgate env --proxy 172.30.0.2:8080)"; cp "$${SSL_CERT_FILE%/*}"/* /trust']
    volumes:
      - state:/var/lib/outgate
      - trust:/trust
    network_mode: none
    depends_on:
      gateway: {condition: service_healthy}

  agent:
    <<: *confined
    image: python:3.12 # your agent's image
    command: [bash]
    user: "1000:1000"
    working_dir: /tmp
    env_file: agent.env
    environment: {HOME: /tmp}
    volumes:
      - trust:/trust:ro
    networks: [sandbox]
    dns: [172.30.0.2]
    depends_on:
      trust: {condition: service_completed_successfully}

networks:
  outside: {}
  sandbox:
    internal: true
    driver_opts:
      com.docker.network.bridge.gateway_mode_ipv4: isolated # or the host's own services could be reached
    ipam:
      config:
        - {subnet: 172.30.0.0/24, ip_range: 172.30.0.128/25}

volumes:
  state: {}
  trust: {}
