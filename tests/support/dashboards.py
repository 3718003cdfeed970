"""The SQL that Grafana would send for the provisioned dashboards."""

import json
import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "deploy/grafana/dashboards"


def ask(connection, sql):
    return connection.exec_driver_sql(sql, execution_options={"no_parameters": True}).all()


def queries(connection, **chosen):
    """Each variable's and panel's SQL, by name. A variable not chosen takes its first option."""
    found = {}
    for path in sorted(FOLDER.glob("*.json")):
        dashboard = json.loads(path.read_text(encoding="utf-8"))
        values, section = {}, dashboard["title"]
        for variable in dashboard["templating"]["list"]:
            name, first = variable["name"], ""
            if variable["type"] == "query":
                sql = found[f"${name}"] = _filled(variable["query"], values)
                first = next((str(option[-1]) for option in ask(connection, sql)), "")
            values[name] = chosen.get(name, first)
        for panel in dashboard["panels"]:
            if panel["type"] == "row":
                section = re.split("[,:]", panel["title"])[0]
            for target in panel.get("targets", ()):
                name = f"{section}: {panel['title'] or 'Summary'}"
                assert name not in found
                found[name] = _filled(target["rawSql"], values)
    return found


def _filled(sql, values):
    def sqlstring(match):
        assert match[1], f"A variable is not in the sqlstring format: {sql}"
        return "'" + values[match[1]].replace("'", "''").replace('"', '\\"') + "'"

    return re.sub(r"\$(?:\{(\w+):sqlstring\})?", sqlstring, sql)
