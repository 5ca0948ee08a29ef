# A build that fetches one repository and its dependencies from a company's own servers, and uploads one report.
# Nobody is there to approve anything, so no rule needs approval.
version: 1
name: ci-job

include:
  # These servers have private addresses, which only an entry that says so may reach.
  - {preset: git, hosts: [git.corp.example/acme/app.git], private: &servers [10.20.0.0/16]}
  - {preset: apt, hosts: [mirror.corp.example/apt], private: *servers}
  - {preset: go, hosts: [mirror.corp.example/go], private: *servers}
  - {preset: maven, hosts: [mirror.corp.example/maven], private: *servers}

allow:
  - host: reports.corp.example:443
    methods: [PUT]
    paths: ["/acme/app/*"]
    private: *servers
    limits: {upload: 50MiB}

limits:
  download: 20GiB

tests:
  - {url: "https://git.corp.example/acme/app.git/info/refs", address: 10.20.0.4, expect: allow}
  - {url: "https://git.corp.example/acme/secrets.git/info/refs", expect: deny}
  - {url: "https://git.corp.example/acme/app.git/git-receive-pack", method: POST, expect: deny}
  - {url: "https://mirror.corp.example/maven/a/b.jar", address: 10.99.0.1, expect: deny}
  - {url: "https://reports.corp.example/acme/app/junit.xml", method: PUT, expect: allow}
  - {url: "https://example.com/", expect: deny}
