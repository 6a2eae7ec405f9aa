//! The API server's etcd, and the little that the lab asks of it directly.

use std::{path::Path, process::Command};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::{confine::tool, daemon::Daemon};

pub const URL: &str = "http://127.0.0.1:2379";

/// For one transaction, within etcd's default limits.
const MOST_OPERATIONS: usize = 128;
const MOST_BYTES: usize = 1 << 20;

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
        let written = self.call("put", &json!({ "key": encoded("lab") }))?;
        let revision = &written["header"]["revision"];
        self.call("compaction", &json!({ "revision": revision }))
            .map(drop)
    }

    /// Stores keys and values, in order, and at most `batch` under one revision.
    pub fn put_all(
        &self,
        entries: impl Iterator<Item = (String, String)>,
        batch: usize,
    ) -> Result<()> {
        let mut entries = entries.peekable();
        while entries.peek().is_some() {
            let (mut puts, mut bytes) = (Vec::new(), 0);
            while puts.len() < batch.min(MOST_OPERATIONS)
                && bytes < MOST_BYTES
                && let Some((key, value)) = entries.next()
            {
                bytes += value.len();
                puts.push(
                    json!({ "requestPut": { "key": encoded(&key), "value": encoded(&value) } }),
                );
            }
            self.call("txn", &json!({ "success": puts }))?;
        }
        Ok(())
    }

    pub fn delete_all(&self, keys: &[String], batch: usize) -> Result<()> {
        keys.chunks(batch.min(MOST_OPERATIONS))
            .try_for_each(|keys| {
                let delete =
                    |key: &String| json!({ "requestDeleteRange": { "key": encoded(key) } });
                let deletes: Value = keys.iter().map(delete).collect();
                self.call("txn", &json!({ "success": deletes })).map(drop)
            })
    }

    fn call(&self, method: &str, request: &Value) -> Result<Value> {
        let url = format!("{URL}/v3/kv/{method}");
        let mut response = self.client.post(url).send(request.to_string())?;
        Ok(serde_json::from_reader(response.body_mut().as_reader())?)
    }
}

fn encoded(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}
