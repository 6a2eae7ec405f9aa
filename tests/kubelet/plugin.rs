//! `kubectl sluice`, through real kubelets into the chart's own pods.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{cluster::Cluster, journeys::write_values, manual::commands};

pub fn asks_the_agents(cluster: &Cluster) -> Result<()> {
    write_values(cluster)?;
    let [install] = commands("install.md", "Install")?;
    cluster.run(&install)?;
    cluster.run(&format!(
        "ln -s '{}' kubectl-sluice",
        lab::sluice_binary()?.display()
    ))?;
    let plugin = |args: &str| cluster.run(&format!("PATH=$PWD:$PATH kubectl sluice {args}"));

    let report: Value = serde_json::from_str(&plugin("status --output=json")?)?;
    for (index, node) in cluster.nodes.iter().enumerate() {
        let row = &report["nodes"][index];
        ensure!(
            row["node"] == *node.name && row["version"].is_string() && row["drift"] == 0,
            "{report}"
        );
    }
    let service = plugin("service kubernetes")?;
    ensure!(
        service.contains("on node-0, node-1, as the API server has it"),
        "{service}"
    );

    plugin("bundle bundle.tar")?;
    let files = cluster.run("tar --list --file=bundle.tar")?;
    for file in [
        "/verify.json",
        "/preflight.json",
        ".agent.log",
        ".prepare-node.log",
    ] {
        ensure!(files.contains(file), "{files}");
    }
    let config =
        cluster.run("tar --extract --to-stdout --file=bundle.tar --wildcards '*/pods.json'")?;
    ensure!(config.contains("KubeProxyConfiguration"), "{config}");

    // An account that may look at pods, and may not run anything in them.
    let refusal = cluster.run(
        r#"kubectl create serviceaccount viewer
           kubectl create clusterrole viewer --verb=list --resource=nodes,pods
           kubectl create clusterrolebinding viewer --clusterrole=viewer --serviceaccount=default:viewer
           cp kubeconfig viewer
           kubectl --kubeconfig=viewer config set-credentials lab --token="$(kubectl create token viewer)"
           until kubectl --kubeconfig=viewer get nodes; do sleep 1; done
           ! ./kubectl-sluice status --kubeconfig=viewer"#,
    )?;
    ensure!(
        refusal.contains("pods/exec") && refusal.contains("No answer: node-0"),
        "{refusal}"
    );
    Ok(())
}
