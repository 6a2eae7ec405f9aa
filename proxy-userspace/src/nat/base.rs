//! The table's fixed sets and chains, which all frontends share.
//!
//! Sluice takes kube-proxy's place among the NAT rules in three steps. A chain just before
//! iptables' marks a Service's packet. One iptables rule accepts that mark where kube-proxy's jump
//! was, so that the rules before it win and those after it see nothing. A chain just after
//! iptables' then translates the packet.
//!
//! In every mode but nftables, that rule also clears the mark. A packet that still has it was
//! accepted by an earlier rule, and stays as it is. Masquerade is then a rule in iptables too.

mod postrouting;

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};
use proxy_common::{
    counter::{Counter, Outcome},
    hint,
    net::{Family, Protocol},
    node::AddressRole,
};

use super::{
    failover,
    iptables::Step,
    layout::Node,
    names::{
        self, Addresses, FAMILIES, METRICS_LOG_GROUP, SERVICES, Scope, TOP_LOG_GROUP,
        TRACE_LOG_GROUP,
    },
};
use crate::linux::nftables::{
    Chain, Contents, Datatype, Field, Hook, Rule, Set, Value, Verdict, status,
};

/// iptables does its DNAT at -100.
const BEFORE_DNAT: i32 = -101;
const AFTER_DNAT: i32 = -99;
/// Before every usual filter chain.
const MANGLE: i32 = -151;

const REFUSALS: [Counter; 4] = [
    Counter::NoEndpoints,
    Counter::UnknownPort,
    Counter::NoLocalEndpoints,
    Counter::SourceNotAllowed,
];
const TRANSLATED: &str = "translated";

/// What only some Services need. Without it, fewer rules lie in every packet's way.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Features {
    pub hints: bool,
    pub direct_return: bool,
    pub failover: bool,
}

/// The chain that counts a packet for this reason, and refuses or drops it.
pub(super) fn refusal(reason: Counter) -> String {
    reason.name().replace('_', "-")
}

pub(super) fn lay_out(node: &Node, features: Features, contents: &mut Contents) {
    add_sets(node, contents);
    add_refusals(contents);
    postrouting::lay_out(node, features, contents);
    let sampling = features.failover.then(|| failover::lay_out(node, contents));
    let mut add = |name: &str, chain| _ = contents.chains.insert(name.to_owned(), chain);
    let loopback = Loopback::of(node);

    let mut marking = marking(node);
    add(
        "mark-prerouting",
        Chain::nat(Hook::Prerouting, BEFORE_DNAT, marking.clone()),
    );
    let services = translating(node, Step::Prerouting).chain([drop_early_answer()]);
    add(
        "nat-prerouting",
        Chain::nat(Hook::Prerouting, AFTER_DNAT, services.collect()),
    );
    marking.extend(loopback.map(|it| it.marking(node)));
    let services =
        translating(node, Step::Output).chain(loopback.into_iter().flat_map(Loopback::services));
    add(
        "mark-output",
        Chain::nat(Hook::Output, BEFORE_DNAT, marking),
    );
    add(
        "nat-output",
        Chain::nat(Hook::Output, AFTER_DNAT, services.collect()),
    );
    add(SERVICES, Chain::of(dispatching()));

    let is_new = Rule::new().has_bits(
        Field::Status,
        status::DNAT | status::CONFIRMED,
        status::DNAT,
    );
    // A firewall's refusal of that packet has the same status.
    let translated = is_new
        .is(Field::Direction, &[0])
        .then(Verdict::Jump(TRANSLATED));
    // IPv6 would keep a hint as the packet's priority.
    let clear_hint = Rule::new()
        .has_bits(Field::Priority, hint::MASK, hint::PREFIX)
        .set_priority(0);
    let incoming = features
        .hints
        .then_some(clear_hint)
        .into_iter()
        .chain([translated.clone()]);
    let incoming = incoming.chain(loopback.map(Loopback::disguise_reply));
    add(
        "after-nat-prerouting",
        Chain::filter(Hook::Prerouting, AFTER_DNAT, incoming.collect()),
    );
    let outgoing = [translated]
        .into_iter()
        .chain(loopback.map(Loopback::restore_request));
    add(
        "after-nat-output",
        Chain::filter(Hook::Output, AFTER_DNAT, outgoing.collect()),
    );
    add(TRANSLATED, Chain::of(after_translation(node, sampling)));

    for (name, chain) in loopback.into_iter().flat_map(Loopback::chains) {
        add(name, chain);
    }
}

fn add_sets(node: &Node, contents: &mut Contents) {
    for scope in Scope::all() {
        let key = scope.types();
        let backend = [Datatype::address(scope.family), Datatype::Port];
        let backends_by = |last| Set::map(&[&key[..], &[last]].concat(), &backend);
        contents.sets.extend([
            (scope.frontends(), Set::verdict_map(&key)),
            (scope.served(), Set::of(&key)),
            (scope.backends(), backends_by(Datatype::Integer)),
            (scope.hinted(), backends_by(Datatype::Priority)),
        ]);
        contents
            .sets
            .extend((!scope.is_node_port).then(|| (scope.direct(), Set::of(&key))));
    }
    for family in FAMILIES {
        for kind in Addresses::ALL {
            let key = vec![Datatype::address(family); kind.repeats()];
            contents
                .sets
                .insert(kind.set(family).to_owned(), Set::of(&key));
        }
    }
    for &(ip, role) in &node.addresses {
        let (family, key) = (Family::of(ip), names::octets(&ip.into()).to_vec());
        contents.add_element(Addresses::Local.set(family), &key, Value::None);
        if role.contains(AddressRole::NODE_PORTS) {
            contents.add_element(Addresses::WithNodePorts.set(family), &key, Value::None);
        }
    }
}

fn add_refusals(contents: &mut Contents) {
    contents
        .counters
        .insert(Counter::FlowsOpened.name().to_owned());
    for reason in REFUSALS {
        contents.counters.insert(reason.name().to_owned());
        let reported = |rule: Rule| {
            rule.count(reason.name())
                .log(TRACE_LOG_GROUP, reason.name())
                .log(TOP_LOG_GROUP, reason.name())
                .log(METRICS_LOG_GROUP, reason.name())
        };
        let refuse = |protocol| reported(Rule::new().protocol(protocol)).reject(protocol);
        let rules = match reason.outcome() {
            Outcome::Refused => [Protocol::TCP, Protocol::UDP, Protocol::SCTP]
                .map(refuse)
                .into(),
            _ => vec![reported(Rule::new()).then(Verdict::Drop)],
        };
        contents.chains.insert(refusal(reason), Chain::of(rules));
    }
}

/// The start of a rule for the packets that may be for a frontend of this scope.
fn addressed_to(scope: Scope) -> Rule {
    let rule = Rule::of(scope.family);
    if scope.is_node_port {
        rule.is_in(
            &[Field::Destination],
            Addresses::WithNodePorts.set(scope.family),
        )
    } else {
        rule
    }
}

fn mark_if_served(start: Rule, scope: Scope, node: &Node) -> Rule {
    start
        .is_in(&scope.fields(), &scope.served())
        .change_mark(0, node.service_mark())
}

fn marking(node: &Node) -> Vec<Rule> {
    Scope::all()
        .map(|scope| mark_if_served(addressed_to(scope), scope, node))
        .collect()
}

fn translating(node: &Node, step: Step) -> impl Iterator<Item = Rule> {
    let (mark, in_iptables) = (node.service_mark(), node.in_iptables);
    let leave = move |family| {
        Rule::of(family)
            .has_any_bit(Field::Mark, mark)
            .change_mark(mark, 0)
            .then(Verdict::Accept)
    };
    FAMILIES
        .into_iter()
        .filter(move |&family| in_iptables.has(family, step))
        .map(leave)
        .chain([Rule::new().then(Verdict::Jump(SERVICES))])
}

/// A NAT chain sees a promoted flow's answer only if conntrack has lost the flow. The client's next
/// segment brings it back, and the backend then sends its own again.
fn drop_early_answer() -> Rule {
    Rule::new()
        .is(Field::Priority, &hint::ANSWER.to_ne_bytes())
        .then(Verdict::Drop)
}

fn dispatching() -> Vec<Rule> {
    let frontends = Scope::all()
        .map(|scope| addressed_to(scope).verdict_map(&scope.fields(), &scope.frontends()));
    // A ClusterIP that the node has on a device may have listeners, as NodeLocal DNSCache's does.
    let unknown_ports = FAMILIES.map(|family| {
        Rule::of(family)
            .is_in(&[Field::Destination], Addresses::ClusterIps.set(family))
            .is_not_in(&[Field::Destination], Addresses::Local.set(family))
            .then(Verdict::Goto(&refusal(Counter::UnknownPort)))
    });
    frontends.chain(unknown_ports).collect()
}

fn is_hairpin(family: Family) -> Rule {
    Rule::of(family).is_in(
        &[Field::Source, Field::Destination],
        Addresses::Hairpins.set(family),
    )
}

/// For the first packet of a flow that anybody's rule has translated.
fn after_translation(node: &Node, sampling: Option<Rule>) -> Vec<Rule> {
    let unmark = sampling.unwrap_or_else(|| Rule::new().change_mark(node.service_mark(), 0));
    let hairpins = FAMILIES.map(|family| is_hairpin(family).change_mark(0, node.masquerade_mark));
    [unmark].into_iter().chain(hairpins).collect()
}

/// NodePorts on 127.0.0.1, without `route_localnet`.
///
/// The kernel routes no packet with a loopback address to or from another device. So a packet bears
/// an address of the node's while it is routed. Conntrack keeps the true one.
#[derive(Clone, Copy)]
struct Loopback {
    stand_in: IpAddr,
}

impl Loopback {
    const RANGE: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8));
    const SCOPE: Scope = Scope {
        family: Family::V4,
        is_node_port: true,
    };
    const BOTH_NATS: u32 = status::DNAT | status::SNAT;

    fn of(node: &Node) -> Option<Self> {
        let mut roles = node.addresses.iter().map(|(_, role)| role);
        roles.find(|role| role.contains(AddressRole::HOST_NODE_PORTS))?;
        let own = node
            .addresses
            .iter()
            .map(|&(ip, _)| ip)
            .filter(|ip| ip.is_ipv4() && !ip.is_loopback());
        let is_pods = |ip: &IpAddr| node.pod_sources.iter().any(|range| range.contains(ip));
        let stand_in = own.min_by_key(|ip| (!node.primary_addresses.contains(ip), is_pods(ip)))?;
        Some(Self { stand_in })
    }

    fn chains(self) -> [(&'static str, Chain); 2] {
        let output = Chain::filter(Hook::Output, BEFORE_DNAT, vec![self.disguise_request()]);
        let input = Chain::filter(Hook::Input, MANGLE, vec![self.restore_reply()]);
        [("loopback-output", output), ("loopback-input", input)]
    }

    fn addressed_here() -> Rule {
        Rule::of(Family::V4).is(Field::Destination, &Ipv4Addr::LOCALHOST.octets())
    }

    #[expect(
        clippy::unused_self,
        reason = "there is such a rule only with a stand-in"
    )]
    fn marking(self, node: &Node) -> Rule {
        mark_if_served(Self::addressed_here(), Self::SCOPE, node)
    }

    fn services(self) -> [Rule; 2] {
        let (scope, key) = (Self::SCOPE, Self::SCOPE.fields());
        let first_packet = Self::addressed_here()
            .is_within(Field::Source, Self::RANGE)
            .is_in(&key, &scope.served());
        [
            first_packet.set_address(Field::Source, self.stand_in),
            Self::addressed_here().verdict_map(&key, &scope.frontends()),
        ]
    }

    fn of_translated_flow(rule: Rule, is_reply: bool) -> Rule {
        rule.has_bits(Field::Status, Self::BOTH_NATS, Self::BOTH_NATS)
            .is(Field::Direction, &[is_reply.into()])
    }

    fn disguise_request(self) -> Rule {
        let rule = Self::addressed_here().is_within(Field::Source, Self::RANGE);
        Self::of_translated_flow(rule, false).set_address(Field::Source, self.stand_in)
    }

    /// The packet has its route by now.
    fn restore_request(self) -> Rule {
        Rule::of(Family::V4)
            .is(Field::Source, names::octets(&self.stand_in.into()))
            .is_within(Field::OriginalSource, Self::RANGE)
            .is(Field::Direction, &[0])
            .has_any_bit(Field::Status, status::DNAT)
            .copy_address(Field::OriginalSource, Field::Source)
    }

    fn disguise_reply(self) -> Rule {
        let rule = Rule::of(Family::V4).is_within(Field::Destination, Self::RANGE);
        Self::of_translated_flow(rule, true).set_address(Field::Destination, self.stand_in)
    }

    fn restore_reply(self) -> Rule {
        let rule = Rule::of(Family::V4)
            .is(Field::Destination, names::octets(&self.stand_in.into()))
            .is_within(Field::OriginalSource, Self::RANGE);
        Self::of_translated_flow(rule, true).copy_address(Field::OriginalSource, Field::Destination)
    }
}
