# An example for a plant with two lines, each with web.host set to 0.0.0.0 and the same password.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: spudsort
    basic_auth:
      username: prometheus  # any name will do
      password_file: spudsort.password
    static_configs:
      - targets: ["line1.local:8470"]
        labels: {line: "1"}
      - targets: ["line2.local:8470"]
        labels: {line: "2"}
