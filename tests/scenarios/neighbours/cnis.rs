//! The rules and filters of pod networks, as each one's source has them.

use std::{net::IpAddr, process::Command};

use anyhow::{Result, ensure};
use lab::{
    Frontend, Lab, Machine, Network, Pod, Protocol, Scenario, TARGET_PORT, UPLINK,
    address::{GATEWAY, PODS, pod_subnet},
    eventually,
};

use super::{
    case,
    changes::{Changes, Tap, spare_address},
    flows::{
        Cast, are_dropped, are_open, are_refused, converse, on_each, publish_local, until_fast,
        ways,
    },
    in_iptables_mode, keeps_netfilter, on_every_path,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        case(aws_node_port_replies_leave_by_the_first_interface),
        case(aws_connmark_chain_sees_no_flow_to_a_service).only(in_iptables_mode),
        case(eks_policy_filters_see_the_frontend_both_ways).only(on_every_path),
        case(filter_that_ends_the_clsact_chain_takes_no_service_away).only(on_every_path),
        case(pod_made_while_the_agent_is_down_is_served).only(on_every_path),
        case(kindnet_early_rule_gets_packets_for_a_cluster_ip),
        case(earlier_redirect_takes_a_cluster_ip),
        case(earlier_rule_in_iptables_takes_a_cluster_ip).only(in_iptables_mode),
        case(flannel_masquerade_spares_pods_and_local_services)
            .only(|shape| shape.network == Network::Vxlan && keeps_netfilter(shape)),
        case(kube_router_policy_judges_the_real_client).only(|shape| {
            shape.network == Network::Bridge { netfilter: true } && keeps_netfilter(shape)
        }),
    ]
}

/// Routes what `pod` sends by a second interface, to `peer`, unless its connection has mark 0x80.
fn on_second_interface<'a>(lab: &'a Lab, pod: &Pod, peer: &Machine) -> Result<Changes<'a>> {
    let (mut node, address) = (Changes::to(lab, lab.node(0)), pod.address(lab.family));
    let [_, gateway] = node.wire_to(peer)?.map(|end| end.get(lab.family));
    node.loosen_rp_filter(UPLINK)?;
    node.add("route", &format!("default via {gateway} table 2"))?;
    node.add("rule", &format!("priority 512 to {address} table main"))?;
    node.add("rule", "priority 1024 fwmark 0x80/0x80 table main")?;
    node.add("rule", &format!("priority 1536 from {address} table 2"))?;
    Ok(node)
}

fn aws_node_port_replies_leave_by_the_first_interface(lab: &Lab) -> Result<()> {
    let Cast { backend, web, .. } = &Cast::with_backend_on(lab, 0)?;
    // It forwards nothing, as the VPC drops a source that is not the interface's own.
    let vpc = Machine::new("vpc", spare_address(2))?;
    let mut node = on_second_interface(lab, backend, &vpc)?;
    node.iptables(&format!(
        "-A PREROUTING -t mangle -i {UPLINK} -m addrtype --dst-type LOCAL --limit-iface-in \
         -j CONNMARK --set-xmark 0x80/0x80"
    ))?;
    node.iptables("-A PREROUTING -t mangle -i veth+ -j CONNMARK --restore-mark --mask 0x80")?;
    let way = (&lab.outside_client, web.at(Frontend::NodePort(0)));
    are_open(&[way], backend)
}

/// The chain marks what is for outside the VPC, as a ClusterIP seems to be.
fn aws_connmark_chain_sees_no_flow_to_a_service(lab: &Lab) -> Result<()> {
    const CHAIN: &str = "AWS-CONNMARK-CHAIN-0";

    let Cast { pod, backend, web } = &Cast::with_backend_on(lab, 1)?;
    let (vpc, link) = (PODS.get(lab.family), pod.link());
    let mut node = on_second_interface(lab, pod, lab.node(1))?;
    node.iptables(&format!("-N {CHAIN} -t nat"))?;
    node.iptables(&format!("-A {CHAIN} -t nat -d {vpc} -j RETURN"))?;
    node.iptables(&format!(
        "-A {CHAIN} -t nat -j CONNMARK --set-xmark 0x80/0x80"
    ))?;
    node.iptables(&format!("-A PREROUTING -t nat -i {link} -j {CHAIN}"))?;
    node.iptables("-A PREROUTING -t nat -j CONNMARK --restore-mark --mask 0x80")?;
    let is_untouched = || {
        let listing = format!("{} -t nat -vS {CHAIN}", lab.family.iptables());
        anyhow::Ok(lab.node(0).run(&listing)?.matches("-c 0 0").count() == 2)
    };

    let tap = Tap::new(lab, &format!("IP daddr {vpc}"))?;
    tap.is_silent_during(|| until_fast(lab, || are_open(&ways(lab, &[pod], web), backend)))?;
    ensure!(is_untouched()?, "the chain saw a Service's flow");
    let _ = pod.glance(Protocol::Udp, lab.outside_server.endpoint(lab.family))?;
    ensure!(!is_untouched()?, "the chain sees no flow at all");
    Ok(())
}

/// The policy's allow list holds the ClusterIP, and replies must be the reverse of what it let out.
fn eks_policy_filters_see_the_frontend_both_ways(lab: &Lab) -> Result<()> {
    let Cast { pod, backend, web } = &Cast::with_backend_on(lab, 1)?;
    let to = web.cluster_ip();
    let (source, destination) = lab.family.pick((26, 30), (22, 38));
    add_filter(lab, pod, "ingress", &allowing(destination, to.ip()))?;
    add_filter(lab, pod, "egress", &allowing(source, to.ip()))?;
    are_open(&[(pod, to)], backend)?;
    are_dropped(&[(pod, backend.endpoint(lab.family))])
}

/// Without TCX, a filter that is added later runs first, and Sluice's program never does.
fn filter_that_ends_the_clsact_chain_takes_no_service_away(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    let restart = |flags| {
        if lab.shape.is_sluice() {
            node.agent.stop()?;
            node.sluice("cleanup")?;
            node.agent.start_with(flags)?;
        }
        anyhow::Ok(())
    };
    restart(&["--prefer-clsact"])?;
    let Cast { pod, backend, web } = &Cast::with_backend_on(lab, 1)?;
    add_filter(lab, pod, "ingress", &[PASS])?;
    are_open(&ways(lab, &[pod], web), backend)?;
    restart(&[])
}

/// An instruction of classic BPF: its code, where to jump if true and if false, and its operand.
type Instruction = [u32; 4];
/// These return `TC_ACT_OK` and `TC_ACT_SHOT`. Both end the chain of filters.
const PASS: Instruction = [0x06, 0, 0, 0];
const DROP: Instruction = [0x06, 0, 0, 2];

/// Drops packets of the family of `address` that do not have it at `offset`, except for ICMPv6.
fn allowing(offset: u32, address: IpAddr) -> Vec<Instruction> {
    const LOAD_WORD: u32 = 0x20;
    const LOAD_HALF: u32 = 0x28;
    const LOAD_BYTE: u32 = 0x30;
    const IF_EQUAL: u32 = 0x15;

    let (ether_type, protocol_at, bytes) = match address {
        IpAddr::V4(address) => (0x0800, 23, address.octets().to_vec()),
        IpAddr::V6(address) => (0x86dd, 20, address.octets().to_vec()),
    };
    let mut program = vec![
        [LOAD_HALF, 0, 0, 12],
        [IF_EQUAL, 1, 0, ether_type],
        PASS,
        [LOAD_BYTE, 0, 0, protocol_at],
        [IF_EQUAL, 0, 1, 58],
        PASS,
    ];
    for (&word, at) in bytes.as_chunks().0.iter().zip((offset..).step_by(4)) {
        let word = u32::from_be_bytes(word);
        program.extend([[LOAD_WORD, 0, 0, at], [IF_EQUAL, 1, 0, word], DROP]);
    }
    program.push(PASS);
    program
}

/// Adds a filter of priority 1 to the node's end of the pod's link. It goes with the pod.
fn add_filter(lab: &Lab, pod: &Pod, hook: &str, program: &[Instruction]) -> Result<()> {
    let (node, link) = (lab.node(0), pod.link());
    let words = |[code, yes, no, operand]: &Instruction| format!("{code} {yes} {no} {operand}");
    let text = program.iter().map(words).collect::<Vec<_>>().join(",");
    node.run(&format!("tc qdisc replace dev {link} clsact"))?;
    let mut tc = Command::new("tc");
    tc.args(["filter", "add", "dev", link, hook, "priority", "1"])
        .args(["protocol", "all", "bpf", "direct-action", "bytecode"])
        .arg(format!("{},{text}", program.len()));
    node.output(&mut tc, "").map(drop)
}

fn pod_made_while_the_agent_is_down_is_served(lab: &Lab) -> Result<()> {
    let Cast { backend, web, .. } = &Cast::with_backend_on(lab, 1)?;
    lab.node(0).agent.kill()?;
    let pod = lab.node(0).plug_pod("latecomer")?;
    eventually("the pod has its network", || {
        pod.reaches(backend.endpoint(lab.family), backend)
    })?;
    are_open(&ways(lab, &[&pod], web), backend)
}

/// kindnet's DNS cache queues such packets. A drop shows as well that the rule got them.
fn kindnet_early_rule_gets_packets_for_a_cluster_ip(lab: &Lab) -> Result<()> {
    let Cast { pod, backend, web } = &Cast::with_backend_on(lab, 1)?;
    let mut node = Changes::to(lab, lab.node(0));
    node.chain(
        "filter hook prerouting priority -300",
        &format!("IP daddr {} drop", web.cluster_ip().ip()),
    )?;
    are_open(&[(pod, web.at(Frontend::LoadBalancer))], backend)?;
    are_dropped(&[(pod, web.cluster_ip())])
}

fn earlier_redirect_takes_a_cluster_ip(lab: &Lab) -> Result<()> {
    let Cast { pod, web, .. } = &Cast::with_backend_on(lab, 1)?;
    // A redirect leads to the address of the pod's link.
    let (host, gateway) = (lab.node(0), pod_subnet(0).host(GATEWAY));
    let _proxy = host.serve(host.name(), gateway)?;
    let mut node = Changes::to(lab, host);
    let (address, link) = (gateway.get(lab.family), pod.link());
    node.add("address", &format!("{address} dev {link}"))?;
    node.chain(
        "nat hook prerouting priority -110",
        &format!(
            "IP daddr {} meta l4proto {{ tcp, udp }} redirect to :{TARGET_PORT}",
            web.cluster_ip().ip()
        ),
    )?;
    are_open(&[(pod, web.cluster_ip())], host)
}

/// The rule stands in the same chain as the proxy's own, so no priority decides for it.
fn earlier_rule_in_iptables_takes_a_cluster_ip(lab: &Lab) -> Result<()> {
    let Cast { pod, web, .. } = &Cast::with_backend_on(lab, 1)?;
    let other = lab.add_pod("other", 0)?;
    let (from, to) = (web.cluster_ip().ip(), other.endpoint(lab.family));
    let mut node = Changes::to(lab, lab.node(0));
    for protocol in ["tcp", "udp"] {
        for chain in ["PREROUTING", "OUTPUT"] {
            node.iptables(&format!(
                "-I {chain} -t nat -p {protocol} -d {from} -j DNAT --to-destination {to}"
            ))?;
        }
    }
    let clients: [&Machine; _] = [pod, lab.node(0)];
    are_open(&clients.map(|client| (client, web.cluster_ip())), &other)
}

/// The lab's overlay has flannel's rules.
fn flannel_masquerade_spares_pods_and_local_services(lab: &Lab) -> Result<()> {
    let Cast { pod, backend, web } = &Cast::with_backend_on(lab, 1)?;
    let near = lab.add_pod("near", 0)?;
    let outside = ways(lab, &[&lab.outside_client], &publish_local(lab, &near)?);
    for (ways, backend) in [
        (&[(&**pod, web.cluster_ip())][..], backend),
        (&outside, &near),
    ] {
        on_each(ways, |client, protocol, to| {
            let source = converse(client, protocol, to, backend)?.peer.ip();
            ensure!(source == client.address(lab.family), "it became {source}");
            Ok(())
        })?;
    }
    Ok(())
}

fn kube_router_policy_judges_the_real_client(lab: &Lab) -> Result<()> {
    const CHAIN: &str = "KUBE-POD-FW-BACKEND";

    let Cast { pod, backend, web } = &Cast::with_backend_on(lab, 0)?;
    let stranger = lab.add_pod("stranger", 0)?;
    let mut node = Changes::to(lab, lab.node(0));
    node.iptables(&format!("-N {CHAIN}"))?;
    for rule in [
        "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
        "-p ipv6-icmp -j ACCEPT",
        "-m addrtype --src-type LOCAL -j ACCEPT",
        &format!("-s {} -j ACCEPT", pod.address(lab.family)),
        "-j REJECT",
    ] {
        node.iptables(&format!("-A {CHAIN} {rule}"))?;
    }
    for hook in ["FORWARD", "OUTPUT"] {
        let address = backend.address(lab.family);
        node.iptables(&format!("-I {hook} -d {address} -j {CHAIN}"))?;
    }
    until_fast(lab, || {
        are_open(&ways(lab, &[pod, lab.node(0)], web), backend)
    })?;
    are_refused(&ways(lab, &[&lab.outside_client], web))?;
    // A bridged packet's refusal does not always find its way back.
    on_each(&ways(lab, &[&stranger], web), |client, protocol, to| {
        let outcome = client.glance(protocol, to)?;
        ensure!(outcome.clone().answer().is_err(), "{outcome}");
        Ok(())
    })
}
