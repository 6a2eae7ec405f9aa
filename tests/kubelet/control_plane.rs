//! etcd, the API server with RBAC, the controller manager and the scheduler, and a name server
//! that knows them. They run in the lab's own network namespace.

use std::{fs, path::Path, process::Command};

use anyhow::Result;
use lab::{
    Daemon, Family,
    address::{API_SERVER, CLUSTER_IPS},
    output_of, tool,
};
use serde_json::json;

/// The agent is given this name, so the static binary must be able to ask a name server.
pub const API_NAME: &str = "api.lab.test";
/// No secret: nothing outside the lab's namespaces can reach this server.
const TOKEN: &str = "lab";

/// Leaves a `kubeconfig` in `folder`.
pub fn start(folder: &Path) -> Result<Vec<Daemon>> {
    write_files(folder)?;
    let address = format!("address replace {API_SERVER} dev lo");
    output_of(Command::new("ip").args(address.split(' ')), "")?;
    let start = |program: &str, args: &str| {
        let mut command = Command::new(tool(program)?);
        command.args(args.split_whitespace()).current_dir(folder);
        Daemon::spawn(&mut command, &folder.join(format!("{program}.log")))
    };
    let mut daemons = vec![
        start("coredns", "-conf=Corefile")?,
        start("etcd", "--data-dir=etcd --unsafe-no-fsync")?,
    ];
    let mut server = start(
        "kube-apiserver",
        &format!(
            "--etcd-servers=http://127.0.0.1:2379 --advertise-address={API_SERVER}
             --service-cluster-ip-range={} --allow-privileged --authorization-mode=RBAC
             --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv
             --service-account-issuer=https://kubernetes.default.svc
             --service-account-key-file=tls.crt --service-account-signing-key-file=tls.key
             --kubelet-preferred-address-types=InternalIP",
            CLUSTER_IPS.get(Family::V4)
        ),
    )?;
    server.await_ready("kube-apiserver", || {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(["--kubeconfig=kubeconfig", "get", "--raw=/readyz"]);
        output_of(kubectl.current_dir(folder), "").map(drop)
    })?;
    let client = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0";
    let keys = "--root-ca-file=tls.crt --service-account-private-key-file=tls.key";
    let plugins = "--flex-volume-plugin-dir=plugins";
    daemons.extend([
        server,
        start(
            "kube-controller-manager",
            &format!("{client} {keys} {plugins}"),
        )?,
        start("kube-scheduler", client)?,
    ]);
    Ok(daemons)
}

fn write_files(folder: &Path) -> Result<()> {
    let identity = rcgen::generate_simple_self_signed([API_SERVER.to_string(), API_NAME.into()])?;
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "lab", "cluster": {
            "server": format!("https://{API_SERVER}:6443"),
            "certificate-authority": folder.join("tls.crt"),
        } }],
        "users": [{ "name": "lab", "user": { "token": TOKEN } }],
        "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
        "current-context": "lab",
    });
    let corefile =
        format!(". {{\n bind {API_SERVER}\n hosts {{\n {API_SERVER} {API_NAME}\n }}\n}}\n");
    for (name, content) in [
        ("tls.crt", identity.cert.pem()),
        ("tls.key", identity.signing_key.serialize_pem()),
        ("tokens.csv", format!("{TOKEN},lab,lab,system:masters\n")),
        ("kubeconfig", kubeconfig.to_string()),
        ("Corefile", corefile),
    ] {
        fs::write(folder.join(name), content)?;
    }
    Ok(())
}
