//! `sluice preflight` names what is wrong, and changes nothing.

use std::fs;

use anyhow::{Result, ensure};
use lab::{Lab, UPLINK, eventually, scratch, sluice_binary};
use serde_json::{Value, json};

use crate::support::{
    kube_proxy::Mode,
    operator::{config_with, uninstall},
    shell::{code_with_no_reader, run},
};

const AS_THE_AGENT: &str = "setpriv --bounding-set=-all,+bpf,+net_admin,+perfmon --inh-caps=-all";

fn preflight(lab: &Lab, wrapper: &str, code: i32) -> Result<Value> {
    let line = format!("{wrapper} sluice preflight -o json");
    run(lab, &line)?.exits(code)?.json()
}

pub fn finds(lines: &Value, [check, level]: [&str; 2], words: &[&str]) -> Result<()> {
    let is_it = |line: &Value| {
        let detail = line["detail"].as_str().unwrap_or_default();
        line["check"] == check && line["level"] == level && words.iter().all(|w| detail.contains(w))
    };
    ensure!(
        lines.as_array().into_iter().flatten().any(is_it),
        "no {level} of {check} has {words:?}: {lines:#}"
    );
    Ok(())
}

pub fn preflight_warns_and_fails_for_the_right_things(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    lab.publish(lab.service("web").dual_stack().exposed())?;
    let lines = preflight(lab, AS_THE_AGENT, 0)?;
    let mut all = lines.as_array().into_iter().flatten();
    ensure!(all.all(|line| line["level"] == "ok"), "{lines:#}");
    for check in ["nftables", "configuration", "api", "services"] {
        finds(&lines, [check, "ok"], &[])?;
    }
    ensure!(!node.run("nft list tables")?.contains("preflight"));
    // A verdict that nobody has read must not pass for a yes.
    ensure!(code_with_no_reader(lab, "preflight")? == Some(2));
    ensure!(code_with_no_reader(lab, "status")? == Some(0));

    finds(&lines, ["fast-path", "ok"], &["policy"])?;
    node.run("nft add table inet throttle")?;
    node.run("nft add chain inet throttle a { type filter hook forward priority 0 ; }")?;
    node.run("nft add rule inet throttle a ct state new limit rate over 900/second drop")?;
    let words = ["established and not policy", "throttle"];
    finds(
        &preflight(lab, AS_THE_AGENT, 0)?,
        ["fast-path", "warning"],
        &words,
    )?;

    for line in [
        "ip route delete default".to_owned(),
        "ip xfrm policy add src 192.0.2.8 dst 192.0.2.9 dir out".to_owned(),
        format!("tc qdisc add dev {UPLINK} root tbf rate 1gbit burst 1mb latency 1s"),
    ] {
        node.run(&line)?;
    }
    node.sysctl(&[("net/ipv6/conf/all/forwarding", "0")])?;
    let lines = preflight(lab, AS_THE_AGENT, 0)?;
    for (check, words) in [
        ("routes", ["no route to ClusterIP 10.96", "Service range"]),
        ("ipsec", ["policies", "no flow takes the fast path"]),
        ("fast-path", ["off and not policy", "IPsec"]),
        ("devices", [UPLINK, "tbf"]),
        ("forwarding", ["ipv6", "=1"]),
    ] {
        finds(&lines, [check, "warning"], &words)?;
    }
    eventually("status gives the reasons", || {
        let status = run(lab, "sluice status")?;
        status.says("IPsec").and(status.says("a tbf qdisc"))
    })?;
    run(lab, "sluice explain default/web")?.says("no_host_route")?;

    // The kernel must have read the batch to refuse it, though it is never committed.
    node.run("nft add table inet sluice-preflight")?;
    node.run("nft add chain inet sluice-preflight preflight")?;
    finds(
        &preflight(lab, AS_THE_AGENT, 1)?,
        ["nftables", "failure"],
        &["nft_masq"],
    )?;

    uninstall(lab)?;
    run(lab, "sluice status")?.exits(2)?.says("not installed")?;
    let hide = r#"unshare --mount sh -c 'mount -t tmpfs none /sys/fs/bpf && exec "$@"' sh"#;
    let lines = preflight(lab, &format!("{hide} setpriv --bounding-set=-all"), 1)?;
    finds(&lines, ["capabilities", "failure"], &["CAP_BPF"])?;
    finds(
        &lines,
        ["bpffs", "warning"],
        &["init container", "mount -t bpf"],
    )?;
    finds(&lines, ["routes", "warning"], &["no IPv4 default route"])
}

/// As `kubectl debug node` makes it: a root and a sysfs of its own, with the node's files at /host.
fn from_a_debug_pod(lab: &Lab) -> Result<Value> {
    let folder = scratch("debug-pod")?;
    let script = format!(
        "set -e; cd {folder}; mkdir root; mount -t tmpfs none root; cd root
         mkdir host proc sys; mount --rbind / host; mount --rbind /proc proc; mount --rbind /sys sys
         mount -t tmpfs none sys/fs/bpf; ln -s host/usr host/lib host/lib64 .
         exec chroot . /host{sluice} preflight -o json",
        folder = folder.display(),
        sluice = fs::canonicalize(sluice_binary()?)?.display(),
    );
    let path = folder.join("script");
    fs::write(&path, script)?;
    let line = format!("unshare --mount sh {}", path.display());
    run(lab, &line)?.exits(0)?.json()
}

pub fn preflight_rehearses_on_a_node_without_sluice(lab: &Lab) -> Result<()> {
    let grabber = lab
        .service("grabber")
        .with("externalIPs", json!(["127.0.0.5"]));
    lab.publish(grabber)?;
    uninstall(lab)?;
    let lines = from_a_debug_pod(lab)?;
    finds(&lines, ["bpffs", "ok"], &["/host/sys/fs/bpf"])?;
    finds(&lines, ["api", "warning"], &["give the agent's flags"])?;

    let config = config_with(lab, &json!({ "clusterCIDR": "10.244.0.0/99" }))?;
    let line = format!("sluice preflight -o json {config}");
    let lines = run(lab, &line)?.exits(1)?.json()?;
    finds(&lines, ["configuration", "failure"], &["clusterCIDR"])?;

    let folder = lab.manifests()?.display();
    let line = format!("sluice preflight -o json --manifests={folder}");
    let lines = run(lab, &line)?.exits(0)?.json()?;
    finds(
        &lines,
        ["services", "warning"],
        &["default/grabber", "loopback"],
    )
}

pub fn preflight_knows_cluster_ips_from_a_running_kube_proxy(lab: &Lab) -> Result<()> {
    let (node, backend) = (lab.node(0), lab.add_pod("backend", 0)?);
    lab.publish(lab.service("web").backends(&[&backend]))?;
    uninstall(lab)?;
    for mode in [Mode::Iptables, Mode::Nftables] {
        node.agent.start_as(&mut mode.command(lab, "kube-proxy")?)?;
        lab.await_syncs(lab.family)?;
        let default = node.run("ip route show default")?;
        node.ip("route delete default")?;
        let lines = preflight(lab, AS_THE_AGENT, 0)?;
        node.ip(&format!("route add {}", default.trim()))?;
        finds(&lines, ["kube-proxy", "warning"], &["is running"])?;
        finds(
            &lines,
            ["routes", "warning"],
            &["no route to ClusterIP 10.96"],
        )?;
        node.agent.stop()?;
    }
    let pins = node.run("ls /sys/fs/bpf")?;
    ensure!(!pins.contains("sluice"), "it has pinned something");
    Ok(())
}
