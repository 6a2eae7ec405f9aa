//! The real kube-proxy, to be started on a node that Sluice serves.

use std::{env, fs, os::unix::fs::symlink, process::Command};

use anyhow::Result;
use lab::{Family, Lab, scratch, tool};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Iptables,
    Legacy,
    Nftables,
}

impl Mode {
    /// kube-proxy with the first node's configuration, under the name `program`.
    pub fn command(self, lab: &Lab, program: &str) -> Result<Command> {
        self.command_with(lab, program, &["primary"])
    }

    pub fn command_with(self, lab: &Lab, program: &str, node_ports_on: &[&str]) -> Result<Command> {
        let (node, folder) = (lab.node(0), scratch(&format!("{program}-{self:?}"))?);
        let name = if self == Self::Nftables {
            "nftables"
        } else {
            "iptables"
        };
        let mut config: Value = serde_json::from_slice(&fs::read(node.agent.config_file())?)?;
        config["mode"] = name.into();
        config[name] = json!({ "minSyncPeriod": "1ms" });
        config["nodePortAddresses"] = json!(node_ports_on);
        fs::write(folder.join("config.json"), config.to_string())?;
        symlink(tool("kube-proxy")?, folder.join(program))?;
        if self == Self::Legacy {
            for (family, verb) in Family::BOTH
                .iter()
                .flat_map(|family| ["", "-save", "-restore"].map(|verb| (family, verb)))
            {
                let link = folder.join(format!("{}{verb}", family.iptables()));
                symlink(tool("iptables-legacy")?, link)?;
            }
        }
        let mut command = Command::new("env");
        command
            .arg(format!("PATH={}:{}", folder.display(), env::var("PATH")?))
            .arg(program)
            .arg(format!("--config={}/config.json", folder.display()))
            .arg(format!("--hostname-override={}", node.name()));
        Ok(command)
    }
}
