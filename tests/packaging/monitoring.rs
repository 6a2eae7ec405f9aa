//! The chart's ServiceMonitor, alerts and dashboard.

use std::fs;

use anyhow::{Context, Result, ensure};
use lab::output_of;
use serde_json::{Value, json};

use crate::{
    chart::{Rendered, tool},
    manual::workspace,
};

fn monitored() -> Result<Rendered> {
    Rendered::with(json!({ "monitoring": {
        "serviceMonitor": true,
        "alerts": true,
        "dashboard": true,
        "labels": { "release": "prometheus" },
    } }))
}

fn promtool(rules: &Value, args: [&str; 3]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("rules.json"), rules.to_string())?;
    fs::write(
        folder.path().join("cases.yaml"),
        include_str!("alerts.yaml"),
    )?;
    output_of(tool("promtool").args(args).current_dir(&folder), "").map(drop)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn alerts_fire_when_they_should() -> Result<()> {
    let chart = monitored()?;
    let rules = &chart.object("PrometheusRule", "sluice")?["spec"];
    promtool(rules, ["test", "rules", "cases.yaml"])
}

pub fn queries_parse_and_name_documented_metrics() -> Result<()> {
    let chart = monitored()?;
    let file = &chart.object("ConfigMap", "sluice-dashboard")?["data"]["sluice.json"];
    let dashboard: Value = serde_json::from_str(file.as_str().context("no dashboard")?)?;
    let alerts = &chart.object("PrometheusRule", "sluice")?["spec"];
    let queries: Vec<_> = items(&dashboard["panels"])
        .flat_map(|panel| items(&panel["targets"]))
        .chain(items(&alerts["groups"][0]["rules"]))
        .filter_map(|holder| holder["expr"].as_str())
        .map(|query| query.replace("$__rate_interval", "5m"))
        .collect();
    ensure!(queries.len() > 10, "{queries:?}");

    let as_rule = |(index, query)| json!({ "record": format!("query{index}"), "expr": query });
    let rules: Value = queries.iter().enumerate().map(as_rule).collect();
    let rules = json!({ "groups": [{ "name": "all", "rules": rules }] });
    promtool(&rules, ["check", "rules", "rules.json"])?;

    let manual = fs::read_to_string(workspace().join("docs/metrics.md"))?;
    let is_documented = |name: &str| {
        // The manual leaves kube-proxy's prefix to the head of a table.
        let name = name.trim_start_matches("kubeproxy_");
        let name = name.trim_end_matches("_bucket");
        ['`', '{']
            .iter()
            .any(|end| manual.contains(&format!("`{name}{end}")))
    };
    for query in &queries {
        let names = metric_names(query);
        ensure!(!names.is_empty(), "no metric in {query}");
        for name in names {
            ensure!(name == "up" || is_documented(name), "there is no {name}");
        }
    }
    Ok(())
}

fn metric_names(query: &str) -> Vec<&str> {
    let prefixes = ["sluice_", "kubeproxy_", "rest_client_", "process_"];
    query
        .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|&word| word == "up" || prefixes.iter().any(|start| word.starts_with(start)))
        .collect()
}

pub fn the_service_leads_to_the_metrics_port() -> Result<()> {
    let chart = monitored()?;
    let selects = |selector: &Value, object: &Value| {
        let labels = &object["metadata"]["labels"];
        let pairs = selector.as_object();
        pairs.is_some_and(|pairs| pairs.iter().all(|(key, value)| labels[key] == *value))
    };
    let monitor = chart.object("ServiceMonitor", "sluice")?;
    let service = chart.object("Service", "sluice-metrics")?;
    ensure!(selects(&json!({ "release": "prometheus" }), monitor));
    ensure!(selects(
        &monitor["spec"]["selector"]["matchLabels"],
        service
    ));
    ensure!(selects(&service["spec"]["selector"], chart.pod("sluice")?));

    let port = &service["spec"]["ports"][0];
    ensure!(port["name"] == monitor["spec"]["endpoints"][0]["port"]);
    let listener = format!("metricsBindAddress: 0.0.0.0:{}", port["port"]);
    ensure!(chart.config()?.contains(&listener), "{}", chart.config()?);
    Ok(())
}
