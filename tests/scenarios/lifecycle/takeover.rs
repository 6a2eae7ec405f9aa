//! The first node goes from Sluice to the real kube-proxy and back, while the second keeps Sluice.

mod abandoned;
mod held;
mod returning;

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Daemon, Family, Frontend, Lab, Machine, Network, Protocol, Proxy, Scenario, Service, Shape,
    address::{NODES, PODS},
    eventually, scratch,
};

use self::held::{Pair, all_go_on, on_every_path};
use crate::support::{kube_proxy::Mode, operator::uninstall};

const REMOVED: &str = "removed kube-proxy's rules";

pub fn scenarios() -> Vec<Scenario> {
    const BRIDGE: Network = Network::Bridge { netfilter: true };
    fn is_everyday_for_iptables(shape: Shape) -> bool {
        [
            (Network::Routed, Proxy::SLUICE_OFF),
            (Network::Vxlan, Proxy::SLUICE),
        ]
        .contains(&(shape.network, shape.proxy))
    }
    let scenarios = [
        Scenario::new(flows_survive_iptables_mode_and_back)
            .only(is_everyday_for_iptables)
            .spoils_cluster(),
        Scenario::new(flows_survive_nftables_mode_and_back).only(|shape| {
            shape.network == Network::Routed
                && [Proxy::SLUICE, Proxy::SLUICE_XDP].contains(&shape.proxy)
        }),
        Scenario::new(flows_survive_legacy_iptables_and_back)
            .only(|shape| shape.network == BRIDGE && shape.proxy == Proxy::SLUICE)
            .spoils_cluster(),
        Scenario::new(flows_survive_every_mode_and_back)
            .only(|shape| {
                shape.is_sluice() && shape.network != Network::Bridge { netfilter: false }
            })
            .spoils_cluster()
            .long(),
        Scenario::new(running_kube_proxy_is_named_and_its_flows_need_no_other_nat)
            .only(Shape::is_default)
            .spoils_cluster(),
        Scenario::new(calico_still_finds_a_chain_in_kube_proxys_table).only(Shape::is_default),
        Scenario::new(leftovers_of_ipvs_mode_are_cleared)
            .on_manifests()
            .only(Shape::is_default),
    ];
    let all = scenarios
        .into_iter()
        .chain(abandoned::scenarios())
        .chain(returning::scenarios());
    all.map(Scenario::in_one_family).collect()
}

fn settle(lab: &Lab) -> Result<()> {
    Family::BOTH
        .into_iter()
        .try_for_each(|family| lab.settle_in(family))
}

/// Every rule of the first node, in both interfaces, without counters and comments.
fn ruleset(lab: &Lab) -> Result<String> {
    let mut all = lab.node(0).run("nft list tables")?;
    for program in ["iptables", "ip6tables"] {
        all += &lab.node(0).run(&format!("{program}-save"))?;
        all += &lab.node(0).run(&format!("{program}-legacy-save"))?;
    }
    Ok(all)
}

/// Runs `work` while each of `clients` keeps opening flows, which it returns.
fn amid_new_flows(
    clients: &[(&Machine, &Service, Frontend)],
    work: impl FnOnce() -> Result<()>,
) -> Result<Vec<Pair>> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let opener = scope.spawn(|| {
            let paths = clients
                .iter()
                .flat_map(|path| Family::BOTH.map(|family| (path, family)));
            let mut pairs = Vec::new();
            for ((client, service, frontend), family) in paths.cycle().take(2000) {
                if is_done.load(Ordering::Relaxed) {
                    break;
                }
                pairs.push(Pair::open(client, service.at_in(*frontend, family))?);
                thread::sleep(Duration::from_millis(5));
            }
            anyhow::Ok(pairs)
        });
        let outcome = work();
        is_done.store(true, Ordering::Relaxed);
        outcome.and(opener.join().expect("opening never panics"))
    })
}

/// Runs `work` while each of `pairs` is in use.
fn amid_traffic(pairs: &mut [Pair], work: impl FnOnce() -> Result<()>) -> Result<()> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let user = scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                pairs.iter_mut().try_for_each(Pair::tcp_goes_on)?;
            }
            Ok(())
        });
        let outcome = work();
        is_done.store(true, Ordering::Relaxed);
        outcome.and(user.join().expect("asking never panics"))
    })
}

fn take_over(lab: &Lab) -> Result<()> {
    let agent = &lab.node(0).agent;
    let removals = || agent.log().matches(REMOVED).count();
    let before = removals();
    agent.start()?;
    eventually("the rules are removed", || {
        ensure!(removals() > before, "the log does not say so");
        Ok(())
    })
}

fn flows_survive_iptables_mode_and_back(lab: &Lab) -> Result<()> {
    round_trip(lab, Mode::Iptables)?;
    // The table itself stays.
    (lab.node(0).agent).logs(&[REMOVED, "its chains in table ip nat"])
}

fn flows_survive_nftables_mode_and_back(lab: &Lab) -> Result<()> {
    round_trip(lab, Mode::Nftables)
}

/// Afterwards the FORWARD policy is DROP, as on a host that runs Docker.
fn flows_survive_legacy_iptables_and_back(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    for family in Family::BOTH {
        let program = format!("{}-legacy", family.iptables());
        let (pods, nodes) = (PODS.get(family), NODES.get(family));
        for rule in [
            "-N CNI".to_owned(),
            "-A FORWARD -j CNI".to_owned(),
            format!("-A CNI -s {pods} -j ACCEPT"),
            format!("-A CNI -s {nodes} -j ACCEPT"),
            "-A INPUT -p 253 -c 7 700".to_owned(),
        ] {
            node.run(&format!("{program} {rule}"))?;
        }
    }
    round_trip(lab, Mode::Legacy)?;
    for family in Family::BOTH {
        node.run(&format!("{}-legacy -P FORWARD DROP", family.iptables()))?;
    }
    let backend = lab.add_pod("backend", 1)?;
    let web = lab.service("web").dual_stack().exposed();
    let web = lab.publish(web.backends(&[&backend]))?;
    for family in Family::BOTH {
        let node_port = web.at_in(Frontend::NodePort(0), family);
        lab.outside_client.reaches(node_port, &backend)?;
    }
    let saved = node.run("iptables-legacy-save --counters")?;
    ensure!(saved.contains("[7:700] -A INPUT"), "{saved}");
    Ok(())
}

fn flows_survive_every_mode_and_back(lab: &Lab) -> Result<()> {
    [Mode::Nftables, Mode::Iptables, Mode::Legacy]
        .into_iter()
        .try_for_each(|mode| round_trip(lab, mode).with_context(|| format!("{mode:?}")))
}

fn round_trip(lab: &Lab, mode: Mode) -> Result<()> {
    let (node, pod) = (lab.node(0), lab.add_pod("client", 0)?);
    let [here, there, new] = [("here", 0), ("there", 1), ("new", 1)];
    let [here, there, new] = [here, there, new].map(|(name, node)| lab.add_pod(name, node));
    let (here, there, new) = (here?, there?, new?);
    let [near, far] = [("near", &here), ("far", &there)].map(|(name, backend)| {
        let service = lab.service(&format!("{name}-{mode:?}").to_lowercase());
        service.dual_stack().exposed().backends(&[backend])
    });
    lab.apply(&near)?;
    lab.apply(&far)?;
    settle(lab)?;
    let rules_before = ruleset(lab)?;

    let mut sluices = on_every_path(lab, &pod, &[&near, &far])?;
    // Mode nftables has no NodePorts there.
    let on_loopback = || -> Result<Vec<_>> {
        let services = [&near, &far].into_iter().filter(|_| mode != Mode::Nftables);
        let open = |it: &Service| Pair::open(node, (Ipv4Addr::LOCALHOST, it.node_port()).into());
        services.map(open).collect()
    };
    // These wait for the `route_localnet` that kube-proxy sets.
    let mut waiting = on_loopback()?;
    amid_traffic(&mut sluices, || uninstall(lab)).context("during the cleanup")?;
    all_go_on(&mut sluices).context("with no proxy")?;
    node.agent
        .start_as(&mut mode.command_with(lab, "kube-proxy", &[])?)?;
    for family in Family::BOTH {
        lab.await_syncs(family)?;
    }
    sluices.append(&mut waiting);
    all_go_on(&mut sluices).context("under kube-proxy")?;

    let mut held = on_every_path(lab, &pod, &[&near, &far])?;
    held.append(&mut sluices);
    held.append(&mut on_loopback()?);
    node.agent.stop()?;
    let clients: [(&Machine, _, _); _] = [
        (&pod, &far, Frontend::ClusterIp),
        (node, &near, Frontend::ClusterIp),
        (&lab.outside_client, &far, Frontend::NodePort(0)),
    ];
    let mut late = amid_new_flows(&clients, || amid_traffic(&mut held, || take_over(lab)))
        .context("during the takeover")?;
    all_go_on(&mut held).context("after the takeover")?;
    node.sysctl(&[("net/ipv4/conf/all/route_localnet", "0")])?;
    all_go_on(&mut held).context("without route_localnet")?;
    all_go_on(&mut late).context("begun during the takeover")?;

    let rules = ruleset(lab)?;
    for leftover in [
        "KUBE-S",
        "KUBE-EXT",
        "KUBE-PROXY",
        "KUBE-MARK",
        "KUBE-FORWARD",
        "KUBE-NODEPORTS",
        "kube-proxy",
    ] {
        ensure!(!rules.contains(leftover), "{leftover} is left: {rules}");
    }
    let mut others = rules_before.lines().filter(|line| line.starts_with("-A"));
    ensure!(others.all(|rule| rules.contains(rule)), "{rules}");

    // kube-proxy's rules would still lead to the old backends.
    for service in [&near, &far] {
        lab.apply(&service.clone().backends(&[&new]))?;
    }
    settle(lab)?;
    for family in Family::BOTH {
        let vip = far.at_in(Frontend::ClusterIp, family);
        node.reaches(vip, &new)?;
        for old in [&here, &there].map(|pod| pod.address(family)) {
            let family = family.pick("ipv4", "ipv6");
            let list = format!("conntrack -L -f {family} -p udp --dst-nat --reply-src {old}");
            eventually("conntrack has no UDP for the old backend", || {
                let listed = node.run(&list)?;
                ensure!(listed.is_empty(), "{listed}");
                Ok(())
            })?;
        }
    }
    for pair in &mut held {
        pair.tcp_goes_on()?;
        pair.udp_reaches(&new)?;
    }
    Ok(())
}

fn running_kube_proxy_is_named_and_its_flows_need_no_other_nat(lab: &Lab) -> Result<()> {
    let (node, pod) = (lab.node(0), lab.add_pod("client", 0)?);
    let backend = lab.add_pod("backend", 1)?;
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let has_table = |name| anyhow::Ok(node.run("nft list tables")?.contains(name));
    uninstall(lab)?;
    node.run("nft flush ruleset")?;
    node.run("conntrack -F")?;

    let log = scratch("kube-proxy")?.join("log");
    let start = |name| node.enter(|| Daemon::spawn(&mut Mode::Nftables.command(lab, name)?, &log));
    let running = start("kube-proxy")?;
    eventually("kube-proxy serves", || {
        pod.glance(Protocol::Udp, web.cluster_ip())?.answer()
    })?;
    let mut pairs = vec![
        Pair::open(&pod, web.cluster_ip())?,
        Pair::open(&lab.outside_client, web.at(Frontend::NodePort(0)))?,
    ];
    node.agent.start()?;
    let process = format!("process {}", running.pid());
    node.agent.logs(&["kube-proxy is running", &process])?;
    ensure!(has_table("kube-proxy")?, "its rules have gone");
    pairs.push(Pair::open(node, web.cluster_ip())?);
    pairs.push(Pair::open(&pod, web.cluster_ip())?);

    // A pod cannot see another's processes.
    node.agent.kill()?;
    running.terminate()?;
    let running = start("unseen")?;
    eventually("it has its port", || node.agent.get(10249, "/proxyMode"))?;
    eventually("it is healthy", || node.agent.get(10256, "/healthz"))?;
    node.agent.start()?;
    node.agent.logs(&["kube-proxy is running", "port 10249"])?;
    all_go_on(&mut pairs)?;

    running.terminate()?;
    eventually("its rules have given way to Sluice's", || {
        ensure!(has_table("inet sluice")? && !has_table("kube-proxy")?);
        Ok(())
    })?;
    all_go_on(&mut pairs)
}

/// Under `NFTablesMode: Auto`, Felix asks just that.
fn calico_still_finds_a_chain_in_kube_proxys_table(lab: &Lab) -> Result<()> {
    let (node, backend) = (lab.node(0), lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let list = || node.run("nft list table ip kube-proxy");
    node.agent.stop()?;
    node.run("nft add table ip calico")?;
    node.agent
        .start_as(&mut Mode::Nftables.command(lab, "kube-proxy")?)?;
    for family in Family::BOTH {
        lab.await_syncs(family)?;
    }
    ensure!(list()?.contains(&web.cluster_ip().ip().to_string()));
    node.agent.stop()?;
    take_over(lab)?;

    let left = list()?;
    ensure!(left.matches("chain ").count() == 1, "{left}");
    ensure!(!left.contains("hook"), "{left}");
    node.agent.logs(&["Calico", "NFTablesMode"])?;
    node.reaches(web.cluster_ip(), &backend)?;
    for table in ["ip calico", "ip kube-proxy", "ip6 kube-proxy"] {
        node.run(&format!("nft delete table {table}"))?;
    }
    Ok(())
}

/// Virtual servers need a kernel with IPVS, so the tests on other kernels have those.
fn leftovers_of_ipvs_mode_are_cleared(lab: &Lab) -> Result<()> {
    let (node, backend) = (lab.node(0), lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    uninstall(lab)?;
    let vip = web.cluster_ip();
    node.ip(&format!(
        "link add kube-ipvs0 type bridge\naddress add {} dev kube-ipvs0",
        vip.ip()
    ))?;
    node.ip("address add 2001:db8:5::1/128 dev kube-ipvs0")?;
    for set in ["KUBE-CLUSTER-IP", "KUBE-6-LOOP-BACK", "KUBE-SRC-OTHERS"] {
        node.run(&format!("ipset create {set} hash:ip,port"))?;
    }
    for rule in [
        "-N KUBE-SERVICES",
        "-A OUTPUT -j KUBE-SERVICES",
        "-A KUBE-SERVICES -m set --match-set KUBE-CLUSTER-IP dst,dst -j ACCEPT",
    ] {
        node.run(&format!("iptables -t nat {rule}"))?;
    }

    take_over(lab)?;
    eventually("the device has gone", || {
        ensure!(!node.run("ip link")?.contains("kube-ipvs0"));
        Ok(())
    })?;
    let routes = node.run("ip route show table all")?;
    ensure!(!routes.contains("proto 83"), "{routes}");
    ensure!(!node.run("iptables-save")?.contains("KUBE-SERVICES"));
    let sets = node.run("ipset list -name")?;
    ensure!(sets.trim() == "KUBE-SRC-OTHERS", "{sets}");
    node.run("ipset destroy")?;
    lab.settle()?;
    node.reaches(vip, &backend)
}
