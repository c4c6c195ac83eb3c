"""A real Prometheus scrapes the daemon, and evaluates the dashboard's queries."""

import contextlib
import json
import subprocess
import urllib.parse

import offloadd
import pytest
import torch
from daemons import ROOT, Daemon, fetch, free_port, wait_until

NAME = 'a "job"\\\n} 1 é'


def test_every_panel_has_data(tmp_path, download_deb):
    programs, web = download_deb("prometheus") / "usr/bin", f"127.0.0.1:{free_port()}"
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    param = torch.nn.Parameter(torch.ones(1000))
    param.grad = torch.ones(1000)

    def query(text):
        optimizer.step()
        text = text.replace("$node", ".*").replace("$__rate_interval", "1m")
        with contextlib.suppress(OSError):
            answer = fetch(f"{web}/api/v1/query?{urllib.parse.urlencode({'query': text})}")
            return json.loads(answer)["data"]["result"]

    with Daemon("--metrics", "127.0.0.1:0") as daemon:
        optimizer = offloadd.AdamW([param], job=NAME, address=daemon.address)
        targets = {"job_name": "offloadd", "static_configs": [{"targets": [daemon.metrics]}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [targets]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        server = subprocess.Popen(
            [
                programs / "prometheus",
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                f"--web.listen-address={web}",
            ],
            cwd=tmp_path,
        )
        try:
            for panel in panels:
                wait_until(lambda panel=panel: query(panel["targets"][0]["expr"]), 60)
            (norm,) = query("offloadd_grad_norm")
            assert float(norm["value"][1]) == pytest.approx(1000**0.5)
            assert norm["metric"]["job_name"] == NAME.replace("\n", "\\x0a")
        finally:
            server.terminate()
            server.wait(30)
        optimizer.close()
