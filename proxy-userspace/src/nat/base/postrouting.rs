//! The fixed chains after routing: masquerade, and what the egress program must be told.

use proxy_common::{
    hint,
    net::{Family, Protocol},
    node::RELAY_PORT,
    verdict,
};

use super::{Features, is_hairpin};
use crate::{
    linux::nftables::{Chain, Contents, Field, Hook, Rule, Verdict, status},
    nat::{
        iptables::Step,
        layout::Node,
        names::{Addresses, FAMILIES, Scope},
    },
};

/// iptables does its SNAT at 100.
const BEFORE_SNAT: i32 = 99;
const AFTER_SNAT: i32 = 101;
const LAST: i32 = i32::MAX - 1;
const MASQUERADING: &str = "masquerading";

pub(super) fn lay_out(node: &Node, features: Features, contents: &mut Contents) {
    let mut add = |name: &str, chain| _ = contents.chains.insert(name.to_owned(), chain);
    let mut masquerading = Vec::new();
    let mut relaying = Vec::new();
    for family in FAMILIES.into_iter().filter(|_| features.direct_return) {
        let name = format!("direct-return{}", family as u8);
        masquerading
            .extend(was_for_direct_return(family).map(|rule| rule.then(Verdict::Jump(&name))));
        add(&name, Chain::of(sparing_local_backends(node, family)));
        relaying.extend(was_for_direct_return(family).map(ask_to_relay));
    }
    let alone = FAMILIES
        .into_iter()
        .filter(|&family| !node.in_iptables.has(family, Step::Postrouting));
    // A tunnel's own packet would inherit the mark.
    let unmark = |family| Rule::of(family).change_mark(node.masquerade_mark, 0);
    masquerading.extend(alone.map(|family| unmark(family).masquerade()));
    // Even an empty chain on a hook costs each new flow a call.
    if !masquerading.is_empty() {
        let is_marked = Rule::new().has_any_bit(Field::Mark, node.masquerade_mark);
        let postrouting = vec![is_marked.then(Verdict::Jump(MASQUERADING))];
        add(
            "nat-postrouting",
            Chain::nat(Hook::Postrouting, BEFORE_SNAT, postrouting),
        );
        add(MASQUERADING, Chain::of(masquerading));
    }
    if node.has_peers {
        relaying.extend(FAMILIES.map(drop_forged_relay));
    }
    if !relaying.is_empty() {
        add(
            "relay-postrouting",
            Chain::filter(Hook::Postrouting, AFTER_SNAT, relaying),
        );
    }
    if node.programs_open_flows {
        add(
            "stamp-postrouting",
            Chain::nat(Hook::Postrouting, LAST, stamping()),
        );
    }
}

/// The starts of rules for the flows that go to a frontend with direct server return.
fn was_for_direct_return(family: Family) -> [Rule; 2] {
    let original = [
        Field::OriginalDestination,
        Field::Protocol,
        Field::OriginalDestinationPort,
    ];
    let set = Scope {
        family,
        is_node_port: false,
    }
    .direct();
    // `nft` knows the port's type only once it knows the protocol.
    [Protocol::TCP, Protocol::UDP].map(|protocol| {
        let is_unanswered = Rule::of(family).has_bits(
            Field::Status,
            status::DNAT | status::SEEN_REPLY,
            status::DNAT,
        );
        is_unanswered.protocol(protocol).is_in(&original, &set)
    })
}

/// A backend on this node sees an outside client's own address.
fn sparing_local_backends(node: &Node, family: Family) -> Vec<Rule> {
    let is_host = Rule::of(family).is_in(&[Field::Source], Addresses::Local.set(family));
    let others = node
        .pod_matches(family)
        .into_iter()
        .chain([is_host, is_hairpin(family)]);
    let is_here =
        Rule::of(family).is_in(&[Field::Destination], Addresses::DirectBackends.set(family));
    others
        .map(|rule| rule.then(Verdict::Return))
        .chain([is_here
            .change_mark(node.masquerade_mark, 0)
            .then(Verdict::Accept)])
        .collect()
}

/// The packet has passed the firewall. If the egress program cannot relay it, it goes on with NAT.
fn ask_to_relay(rule: Rule) -> Rule {
    rule.has_any_bit(Field::Status, status::SNAT)
        .set_priority(hint::RELAY)
}

/// A NAT chain sees only a flow's first packet, and only if no earlier one has masqueraded it.
fn stamping() -> Vec<Rule> {
    // A bridged packet has no input device here, so only its source tells it from the host's.
    let of_host = FAMILIES.map(|family| {
        Rule::of(family)
            .is_in(&[Field::Source], Addresses::Local.set(family))
            .then(Verdict::Accept)
    });
    let unstamped = || Rule::new().has_bits(Field::Priority, verdict::STAMP_MASK, 0);
    let special = status::EXPECTED | status::CONFIRMED | status::HELPER;
    let plain = unstamped()
        .has_bits(Field::Status, special, 0)
        .is(Field::ConnectionMark, &[0; 4])
        .is(Field::Zone, &[0; 2]);
    let stamps = [
        plain.add_to_priority(verdict::STAMP).then(Verdict::Accept),
        unstamped().add_to_priority(verdict::STAMP_OF_OTHERS),
    ];
    of_host.into_iter().chain(stamps).collect()
}

/// Other nodes trust this one's address, which a pod gets by being masqueraded. The programs' own
/// packets do not come by here.
fn drop_forged_relay(family: Family) -> Rule {
    Rule::of(family)
        .protocol(Protocol::UDP)
        .is(Field::DestinationPort, &RELAY_PORT.to_be_bytes())
        .is(
            Field::Transport {
                offset: 8,
                length: 2,
            },
            b"Sl",
        )
        .is_in(&[Field::Source], Addresses::Local.set(family))
        .then(Verdict::Drop)
}
