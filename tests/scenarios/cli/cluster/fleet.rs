//! Agents' pods in the real API server, and an operator who runs `kubectl sluice` against it.

use std::{env, os::unix::fs::symlink, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use lab::{Family, Lab, scratch, sluice_binary, tool};
use serde_json::{Value, json};
use ureq::http::Method;

use super::kubelet::Kubelet;

const NAMESPACE: &str = "/api/v1/namespaces/kube-system";

pub struct Fleet<'a> {
    lab: &'a Lab,
    kubelets: Vec<Kubelet>,
    /// The operator's working folder, which has the plugin.
    pub folder: PathBuf,
}

impl<'a> Fleet<'a> {
    /// It has no pods yet.
    pub fn new(lab: &'a Lab) -> Result<Self> {
        let fleet = Self {
            lab,
            kubelets: lab
                .nodes
                .iter()
                .map(Kubelet::start)
                .collect::<Result<_>>()?,
            folder: scratch("fleet")?,
        };
        symlink(sluice_binary()?, fleet.folder.join("kubectl-sluice"))?;
        fleet.create(
            "serviceaccounts",
            &json!({ "metadata": { "name": "sluice" } }),
        )?;
        Ok(fleet)
    }

    pub fn create(&self, resource: &str, object: &Value) -> Result<()> {
        let path = format!("{NAMESPACE}/{resource}");
        self.lab
            .api_server()?
            .request(Method::POST, &path, &object.to_string())
    }

    /// Makes a Node whose commands run on the lab's node `host`.
    pub fn add_node(&self, name: &str, host: usize) -> Result<()> {
        let address = self.lab.node(host).address(Family::V4);
        self.lab.apply_object(&json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {
                "name": name,
                "labels": { "fleet": host.to_string() },
                "annotations": { "note": "hunter2" },
            },
            "status": {
                "addresses": [{ "type": "InternalIP", "address": address }],
                "daemonEndpoints": { "kubeletEndpoint": { "Port": self.kubelets[host].port } },
            },
        }))
    }

    /// Makes an agent's pod, which runs unless it has a reason to wait.
    pub fn add_pod(&self, name: &str, node: &str, waiting: Option<&str>) -> Result<()> {
        let state = waiting.map_or(
            json!({ "running": {} }),
            |it| json!({ "waiting": { "reason": it } }),
        );
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": name,
                "labels": { "app.kubernetes.io/name": "sluice", "app.kubernetes.io/component": "agent" },
                "annotations": { "note": "hunter2", "sluice/config": "clusterCIDR: 10.0.0.0/8" },
            },
            "spec": {
                "nodeName": node,
                "serviceAccountName": "sluice",
                "containers": [{
                    "name": "agent",
                    "image": "sluice",
                    "args": ["run", "--master=https://me:hunter2@api"],
                    "env": [{ "name": "PASSWORD", "value": "hunter2" }],
                }],
            },
            "status": { "containerStatuses": [{ "name": "agent", "ready": waiting.is_none(), "state": state }] },
        });
        self.create("pods", &pod)?;
        let path = format!("{NAMESPACE}/pods/{name}/status");
        self.lab
            .api_server()?
            .request(Method::PUT, &path, &pod.to_string())
    }

    pub fn add_agent(&self, node: &str, host: usize) -> Result<()> {
        self.add_node(node, host)?;
        self.add_pod(&format!("sluice-{node}"), node, None)
    }

    /// Runs `kubectl sluice ARGS` with no capability. Returns all that it printed, if it ends with `code`.
    pub fn kubectl(&self, args: &str, code: i32) -> Result<String> {
        let output = Command::new(tool("setpriv")?)
            .args([
                "--bounding-set=-all",
                "--inh-caps=-all",
                "kubectl",
                "sluice",
            ])
            .args(args.split_whitespace())
            .current_dir(&self.folder)
            .env(
                "PATH",
                format!("{}:{}", self.folder.display(), env::var("PATH")?),
            )
            .env("KUBECONFIG", self.lab.kubeconfig()?)
            .env("NO_PROXY", "*")
            .output()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(
            output.status.code() == Some(code),
            "`kubectl sluice {args}` ended with {}: {text}",
            output.status
        );
        Ok(text)
    }

    pub fn json(&self, args: &str, code: i32) -> Result<Value> {
        let text = self.kubectl(&format!("{args} -o json"), code)?;
        serde_json::from_str(&text).context(text)
    }
}

impl Drop for Fleet<'_> {
    fn drop(&mut self) {
        let labelled = "labelSelector=app.kubernetes.io/name=sluice";
        for path in [
            format!("pods?gracePeriodSeconds=0&{labelled}"),
            "events/sluice".to_owned(),
            "serviceaccounts/sluice".to_owned(),
        ] {
            // What stays makes the next scenario fail.
            let _ = (self.lab.api_server())
                .and_then(|api| api.request(Method::DELETE, &format!("{NAMESPACE}/{path}"), ""));
        }
    }
}
