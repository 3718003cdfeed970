# Grafana reads the SQL views, as a role that can read nothing else.
apiVersion: 1

datasources:
  - name: tensorblame
    uid: tensorblame
    type: grafana-postgresql-datasource
    url: postgres:5432
    user: grafana
    secureJsonData:
      # Without braces, Grafana leaves a $ in the password alone.
      password: $TENSORBLAME_READER_PASSWORD
    jsonData:
      database: tensorblame
      postgresVersion: 1500
      sslmode: disable
      maxOpenConns: 8
    isDefault: true
    editable: false
