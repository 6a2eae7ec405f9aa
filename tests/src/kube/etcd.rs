//! The API server's etcd, and the little that the lab asks of it directly.

use std::{path::Path, process::Command};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{confine::tool, daemon::Daemon};

pub const URL: &str = "http://127.0.0.1:2379";

pub struct Etcd {
    client: ureq::Agent,
    _process: Daemon,
}

impl Etcd {
    pub fn start(folder: &Path) -> Result<Self> {
        let mut command = Command::new(tool("etcd")?);
        command.current_dir(folder).arg("--data-dir=etcd").args([
            format!("--listen-client-urls={URL}"),
            format!("--advertise-client-urls={URL}"),
        ]);
        Ok(Self {
            client: ureq::Agent::config_builder().proxy(None).build().into(),
            _process: Daemon::spawn(&mut command, &folder.join("etcd.log"))?,
        })
    }

    pub fn compact(&self) -> Result<()> {
        // A write of its own gives a revision that has not been compacted yet.
        let written = self.call("put", &json!({ "key": "bGFi" }))?;
        let revision = &written["header"]["revision"];
        self.call("compaction", &json!({ "revision": revision }))
            .map(drop)
    }

    fn call(&self, method: &str, request: &Value) -> Result<Value> {
        let url = format!("{URL}/v3/kv/{method}");
        let mut response = self.client.post(url).send(request.to_string())?;
        Ok(serde_json::from_reader(response.body_mut().as_reader())?)
    }
}
