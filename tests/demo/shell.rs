//! The shell of `cargo xtask demo --keep`.

use std::{env, fs, os::unix::fs::symlink, process::Command};

use anyhow::{Context, Result};
use lab::{Cluster, Service, scratch, sluice_binary};

const STARTUP: &str = r#"
PS1='node-0 \$ '
unset HISTFILE
ask() { (exec 3<>"/dev/tcp/$1/$2" && echo who >&3 && head -n 1 <&3); }
"#;

pub fn open(cluster: &Cluster, web: &Service) -> Result<()> {
    let folder = scratch("shell")?;
    symlink(sluice_binary()?, folder.join("sluice"))?;
    fs::write(folder.join("bashrc"), STARTUP)?;

    let (address, port) = (web.cluster_ip().ip(), web.cluster_ip().port());
    println!("  kubectl get services,endpointslices");
    println!("  sluice status");
    println!("  ask {address} {port}    # which backend answers, and whom it sees\n");

    let mut bash = Command::new("bash");
    bash.arg("--rcfile")
        .arg(folder.join("bashrc"))
        .arg("-i")
        .current_dir(env::current_dir()?)
        .env(
            "PATH",
            format!("{}:{}", folder.display(), env::var("PATH")?),
        )
        .env("KUBECONFIG", cluster.kubeconfig()?)
        .env("KUBECACHEDIR", folder.join("cache"));
    // Its exit status is only that of the user's last command.
    cluster
        .node(0)
        .enter(|| bash.status().map(drop).context("running bash"))
}
