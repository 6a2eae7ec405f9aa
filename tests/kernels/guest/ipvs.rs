//! The real kube-proxy in IPVS mode, and what Sluice makes of what it leaves.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    thread,
};

use anyhow::{Context as _, Result, ensure};
use lab::{Daemon, Family, Frontend, Lab, Machine, address::PODS, eventually, tool};
use serde_json::{Value, json};

use super::all_reach;

const EARLY_PORT: u16 = 20_000;

pub fn node_is_taken_over_from_ipvs_mode(lab: &Lab) -> Result<()> {
    let (node, pod) = (lab.node(0), lab.add_pod("client", 0)?);
    let (old, new) = (lab.add_pod("old", 1)?, lab.add_pod("new", 1)?);
    let web = lab.publish(lab.service("web").exposed().backends(&[&old]))?;
    node.agent.stop()?;
    node.sluice("cleanup")?;
    // IPVS does not mind the entry that this leaves in conntrack, but NAT would.
    node.sysctl(&[("net/netfilter/nf_conntrack_tcp_timeout_syn_sent", "3600")])?;
    pod.attempt_from(EARLY_PORT, web.cluster_ip())?;

    let api = node.enter(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
    let mut command = Command::new(tool("kube-proxy")?);
    command
        .arg(format!("--master=http://{}", api.local_addr()?))
        .arg(format!("--hostname-override={}", node.name()))
        .arg(format!("--cluster-cidr={}", PODS.get(Family::V4)))
        .args(["--proxy-mode=ipvs", "--conntrack-max-per-core=0"]);
    let objects = [node.object(), web.object(), web.slice(lab.family)];
    thread::spawn(move || serve(&api, &objects));
    let log = lab::scratch("ipvs")?.join("log");
    let mut kube_proxy = node.enter(|| Daemon::spawn(&mut command, &log))?;
    kube_proxy.await_ready("kube-proxy", || {
        ensure!(node.run("iptables-save")?.contains("KUBE-CLUSTER-IP"));
        pod.reaches(web.cluster_ip(), &old)
    })?;
    ensure!(leftovers(node)?.len() == 4, "{:?}", leftovers(node)?);
    let ways = [
        (&*pod, Frontend::ClusterIp),
        (node, Frontend::ClusterIp),
        (&lab.outside_client, Frontend::NodePort(0)),
    ];
    let connect = |(client, frontend): (&Machine, _)| client.connect(web.at(frontend));
    let mut held: Vec<_> =
        shadow_agrees(lab, ways.len(), || ways.into_iter().map(connect).collect())?;
    let mut go_on = || {
        let mut all = held.iter_mut();
        all.try_for_each(|it| it.ask()?.answered_by(&old).map(drop))
    };
    go_on()?;

    // Any virtual server that took a new flow would lead it to the old backend.
    let web = web.backends(&[&new]);
    lab.apply(&web)?;
    node.agent.start()?;
    node.agent.logs(&["kube-proxy is running"])?;
    go_on().context("beside kube-proxy")?;
    drop(kube_proxy);
    node.agent.logs(&["IPVS is draining"])?;
    lab.settle()?;
    all_reach(lab, &[&pod, node, &lab.outside_client], &web, &new)?;
    let mut late = node.connect(web.cluster_ip())?;
    // Enough for the fast path to take notice.
    (0..100).try_for_each(|_| go_on()).context("in the drain")?;
    node.agent.kill()?;
    node.agent.start()?;
    go_on().context("after a restart")?;

    drop(held);
    eventually("nothing of kube-proxy's is left", || {
        let left = leftovers(node)?;
        ensure!(left.is_empty(), "{left:?}");
        Ok(())
    })?;
    ensure!(!node.run("ip route show table local")?.contains("proto 83"));
    late.ask()?
        .answered_by(&new)
        .context("begun in the drain")?;
    let mut again = pod.connect_from(EARLY_PORT, web.cluster_ip())?;
    again.ask()?.answered_by(&new)?;
    all_reach(lab, &[&pod, node, &lab.outside_client], &web, &new)?;

    // It returns to a node that nobody has cleaned, and knows only the old backend.
    node.agent.kill()?;
    let mut kube_proxy = node.enter(|| Daemon::spawn(&mut command, &log))?;
    kube_proxy.await_ready("kube-proxy", || pod.reaches(web.cluster_ip(), &old))?;
    node.reaches(web.cluster_ip(), &old)?;
    for frontend in [Frontend::ExternalIp, Frontend::LoadBalancer] {
        lab.outside_client.reaches(web.at(frontend), &old)?;
    }
    // No rule of IPVS mode's claims a NodePort's packet, so those wait for the cleanup.
    let node_port = web.at(Frontend::NodePort(0));
    lab.outside_client.reaches(node_port, &new)?;
    node.sluice("cleanup")?;
    lab.outside_client.reaches(node_port, &old)
}

/// Fails unless `sluice shadow` sees the `flows` that `work` opens, and none differs.
fn shadow_agrees<T>(lab: &Lab, flows: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (node, log) = (lab.node(0), lab::scratch("shadow")?.join("log"));
    let mut command = Command::new(lab::sluice_binary()?);
    command
        .args(["shadow", "--duration=1h", "--output=json", "--manifests"])
        .arg(node.agent.manifests().context("a guest reads manifests")?)
        .arg(format!("--config={}", node.agent.config_file().display()))
        .arg(format!("--hostname-override={}", node.name()));
    let mut shadow = node.enter(|| Daemon::spawn(&mut command, &log))?;
    shadow.await_ready("sluice shadow", || {
        ensure!(fs::read_to_string(&log)?.contains("Listening"));
        Ok(())
    })?;
    let outcome = work()?;
    let (status, said) = (shadow.terminate()?, fs::read_to_string(&log)?);
    let report: Value = serde_json::from_str(&said[said.find('{').context("no report")?..])
        .with_context(|| said.clone())?;
    ensure!(status.success() && report["flows"] == flows, "{said}");
    Ok(outcome)
}

fn leftovers(node: &Machine) -> Result<Vec<&'static str>> {
    let mut found = Vec::new();
    for (listing, trace) in [
        ("cat /proc/thread-self/net/ip_vs", "\nTCP "),
        ("ip link", "kube-ipvs0"),
        ("ipset list -name", "KUBE-"),
        ("iptables-save", "KUBE-SERVICES"),
    ] {
        if node.run(listing)?.contains(trace) {
            found.push(listing);
        }
    }
    Ok(found)
}

/// Stands in for the API server, which is too slow here: `objects` can be read, and never change.
pub fn serve(listener: &TcpListener, objects: &[Value; 3]) -> Result<()> {
    let mut watches = Vec::new();
    loop {
        let (stream, _) = listener.accept()?;
        let mut head = BufReader::new(&stream).lines().map_while(Result::ok);
        let request = head.next().unwrap_or_default();
        head.find(String::is_empty);
        if request.contains("watch=true") {
            respond(&stream, "");
            watches.push(stream);
        } else {
            respond(&stream, &read(&request, objects).to_string());
        }
    }
}

fn read(request: &str, [node, service, slice]: &[Value; 3]) -> Value {
    let list = |object: &Value| {
        json!({
            "apiVersion": object["apiVersion"],
            "kind": format!("{}List", object["kind"].as_str().unwrap_or_default()),
            "metadata": { "resourceVersion": "1" },
            "items": [object],
        })
    };
    match request.split([' ', '?']).nth(1).unwrap_or_default() {
        "/api/v1/nodes" => list(node),
        "/api/v1/services" => list(service),
        "/apis/discovery.k8s.io/v1/endpointslices" => list(slice),
        path if path.starts_with("/api/v1/nodes/") => node.clone(),
        _ => json!({}),
    }
}

fn respond(mut stream: &TcpStream, body: &str) {
    // kube-proxy asks again.
    let _ = write!(
        stream,
        "HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{body}"
    );
}
