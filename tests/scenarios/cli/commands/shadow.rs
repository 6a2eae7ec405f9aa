//! `sluice shadow` beside the real kube-proxy.

use std::{fs, net::SocketAddr, process::Command};

use anyhow::{Context as _, Result, ensure};
use lab::{Frontend, Lab, Machine, Network, Protocol, Proxy, Scenario, Shape, scratch};
use serde_json::{Value, json};

use crate::support::{
    operator::{config_with, on_node},
    shell::{Ended, Running, has, run, run_script},
};

pub fn scenarios() -> Vec<Scenario> {
    fn has_kube_proxy(shape: Shape) -> bool {
        !shape.is_sluice() && shape.serves_neighbours()
    }
    fn is_one_of_each_mode(shape: Shape) -> bool {
        [
            (Network::Routed, Proxy::NFTABLES),
            (Network::Bridge { netfilter: true }, Proxy::IPTABLES),
        ]
        .contains(&(shape.network, shape.proxy))
    }
    fn is_one(shape: Shape) -> bool {
        (shape.network, shape.proxy) == (Network::Routed, Proxy::NFTABLES)
    }
    [
        Scenario::new(shadow_agrees_with_kube_proxy_and_changes_nothing)
            .everyday_on(is_one_of_each_mode),
        Scenario::new(shadow_names_what_would_differ).everyday_on(is_one),
        Scenario::new(shadow_says_which_fast_path_the_node_would_get)
            .in_one_family()
            .long(),
        Scenario::new(shadow_allows_for_endpoints_that_change).long(),
    ]
    .map(|it| it.only(has_kube_proxy))
    .into()
}

/// With no capability but the one that it needs.
fn command(lab: &Lab, flags: &str) -> String {
    let node = lab.node(0);
    let config = node.agent.config_file().display();
    format!(
        "setpriv --bounding-set=-all,+net_admin --inh-caps=-all \
         sluice shadow --config={config} --hostname-override={node} {flags}",
        node = node.name()
    )
}

fn shadow(lab: &Lab, flags: &str, work: impl FnOnce() -> Result<()>) -> Result<Ended> {
    let mut shadow = Running::start(lab, &command(lab, &format!("--duration=1h {flags}")))?;
    shadow.await_listening()?;
    work()?;
    shadow.terminate()
}

fn dial(client: &Machine, to: SocketAddr) -> Result<()> {
    let answered = client.ask(Protocol::Tcp, to);
    answered.map(drop).context(format!("{client} to {to}"))
}

/// All that Sluice could change on the node. kube-proxy tidies its own chains when it likes.
fn snapshot(lab: &Lab) -> Result<String> {
    let script = r"nft -s list ruleset 2>/dev/null \
            | sed '/^table .* kube-proxy/,/^}/d; /^\tchain KUBE-/,/^\t}/d; /^$/d'; \
        find /sys/fs/bpf; tc qdisc | grep -v noqueue; bpftool net show; \
        cd /proc/sys/net; grep -r '' netfilter/nf_conntrack_[atu]* netfilter/*events ipv4/conf/all ipv4/ip_*";
    run_script(lab.node(0), script)
}

fn shadow_agrees_with_kube_proxy_and_changes_nothing(lab: &Lab) -> Result<()> {
    let (node, pod) = (lab.node(0), lab.add_pod("client", 0)?);
    let (near, far) = (lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    let exposed = |name| lab.service(name).exposed();
    let services = [
        exposed("far").backends(&[&far]),
        (exposed("local").backends(&[&near])).with("externalTrafficPolicy", "Local"),
        exposed("host").backends(&[node]),
        exposed("abroad").backends(&[&lab.outside_server]),
    ];
    services.iter().try_for_each(|it| lab.apply(it))?;
    lab.settle()?;

    let (before, mut flows) = (snapshot(lab)?, 0);
    let is_unchanged = || {
        let now = snapshot(lab)?;
        ensure!(now == before, "{before}\nhas become\n{now}");
        Ok(())
    };
    let ended = shadow(lab, "-o json", || {
        for client in [&*pod, node, &lab.outside_client] {
            for service in &services {
                let here = [Frontend::ClusterIp, Frontend::NodePort(0)];
                for frontend in lab.frontends_for(client).filter(|it| here.contains(it)) {
                    dial(client, service.at(frontend))?;
                    flows += 1;
                }
            }
        }
        // Neither of these is a Service's flow.
        dial(&pod, far.endpoint(lab.family))?;
        dial(&pod, on_node(lab, lab::TARGET_PORT))?;
        is_unchanged()
    })?;
    is_unchanged()?;
    let ports =
        ["far", "local", "host", "abroad"].map(|it| (format!("default/{it}:tcp"), 5.into()));
    let expected = json!({
        "flows": flows, "differing": 0, "differences": [], "warnings": [],
        "services": Value::Object(ports.into_iter().collect()),
    });
    has(&ended.exits(0)?.json()?, &expected)?;

    let idle = run(lab, &command(lab, "--duration=0s"))?;
    idle.exits(2)?.says("no new flow")
}

fn shadow_says_which_fast_path_the_node_would_get(lab: &Lab) -> Result<()> {
    let (node, backend) = (lab.node(0), lab.add_pod("backend", 0)?);
    lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let line = command(lab, "--fast-path=policy --duration=0s -o json");
    let report = || run(lab, &line)?.json();
    has(
        &report()?,
        &json!({ "fastPath": "policy", "obstacles": [] }),
    )?;

    let rules = "table inet throttle { chain a { type filter hook forward priority 0; \
                 ct state new limit rate over 900/second drop; }; }";
    node.output(Command::new("nft").args(["-f", "-"]), rules)?;
    let report = report()?;
    let names_it = report["obstacles"][0].to_string().contains("throttle");
    ensure!(
        report["fastPath"] == "established" && names_it,
        "{report:#}"
    );
    node.run("nft delete table inet throttle").map(drop)
}

fn shadow_names_what_would_differ(lab: &Lab) -> Result<()> {
    let (pod, outsider) = (lab.add_pod("client", 0)?, &lab.outside_client);
    let (near, far) = (lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    let web = lab.service("web").exposed().backends(&[&far]);
    let lost = lab.service("lost").backends(&[&far]);
    let moved = lab.service("moved").backends(&[&far]);
    [&web, &lost].into_iter().try_for_each(|it| lab.apply(it))?;
    let moved = lab.publish(moved)?;

    // The operator has the pods' range wrong, and has narrowed the NodePorts to another network.
    let fields = json!({
        "clusterCIDR": "172.31.0.0/16,fdff::/48",
        "nodePortAddresses": ["172.30.0.0/16", "fdfe::/48"],
    });
    let node_port = web.at(Frontend::NodePort(0));
    let ended = shadow(lab, &(config_with(lab, &fields)? + " -o json"), || {
        dial(&pod, web.cluster_ip())?;
        dial(&pod, web.cluster_ip())?;
        dial(outsider, node_port)?;
        dial(lab.node(0), web.cluster_ip())
    })?;
    let client = pod.address(lab.family);
    let differences = json!([
        { "service": "default/web:tcp", "kind": "not_served", "flows": 1, "frontend": node_port },
        { "service": "default/web:tcp", "kind": "masqueraded", "flows": 2, "source": client },
    ]);
    let expected = json!({ "flows": 4, "differing": 3, "differences": differences });
    has(&ended.exits(1)?.json()?, &expected)?;

    // This folder lacks one Service, and has another's backend wrong.
    let (folder, moved) = (scratch("shadow")?, moved.backends(&[&near]));
    let items = json!({ "kind": "List", "items": [moved.object(), moved.slice(lab.family)] });
    fs::write(folder.join("moved.json"), items.to_string())?;
    let ended = shadow(lab, &format!("--manifests={}", folder.display()), || {
        dial(&pod, moved.cluster_ip())?;
        dial(&pod, lost.cluster_ip())
    })?;
    let table = ended.exits(1)?.out;
    for words in [
        ["default/moved:tcp", "would not pick this backend"],
        [&lost.cluster_ip().to_string(), "would not serve"],
        ["Verdict:", "2 of them would differ"],
    ] {
        let has_words = |line: &str| words.iter().all(|it| line.contains(it));
        ensure!(table.lines().any(has_words), "no {words:?} in {table}");
    }
    let nameless = run(lab, &command(lab, "--hostname-override=nobody"))?;
    nameless.exits(2)?.says("Node nobody does not exist")
}

/// The flows race with each change, so some meet kube-proxy's old rules and some its new ones.
fn shadow_allows_for_endpoints_that_change(lab: &Lab) -> Result<()> {
    let pod = lab.add_pod("client", 0)?;
    let backends = [lab.add_pod("near", 0)?, lab.add_pod("far", 1)?];
    let web = lab.publish(lab.service("web").backends(&[&backends[0]]))?;
    let ended = shadow(lab, "-o json", || {
        for round in 1..=10 {
            let backend = &backends[round % 2];
            lab.apply(&web.clone().backends(&[backend]))?;
            lab::eventually("kube-proxy follows", || {
                let outcome = pod.dial(Protocol::Tcp, web.cluster_ip())?;
                outcome.answered_by(backend)
            })?;
        }
        Ok(())
    })?;
    let report = ended.exits(0)?.json()?;
    ensure!(report["flows"].as_u64() >= Some(10), "{report:#}");
    Ok(())
}
