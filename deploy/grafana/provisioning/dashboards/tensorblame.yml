apiVersion: 1

providers:
  - name: tensorblame
    type: file
    disableDeletion: true
    options:
      path: /etc/grafana/dashboards
