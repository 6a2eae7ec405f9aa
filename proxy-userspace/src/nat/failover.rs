//! The table's part in failover: it samples each backend's new flows, and it passes a backend over
//! only under a lease. The packets of other Services pass no extra rule.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use anyhow::Result;
use proxy_common::net::{Family, L4Addr, Protocol, Tuple};

use super::{
    layout::{Node, Part},
    names::{self, FAMILIES, Scope, TABLE},
};
use crate::linux::nftables::{
    Chain, Contents, Datatype, Field, Rule, Set, Table, Transaction, Value, Verdict, status,
};

const SAMPLING: &str = "failover";
const SAMPLED: &str = "failover-sampled";
const SAMPLES: &str = "samples";
/// Of one backend's flows by one frontend address, so many a second are samples.
const RATE: u64 = 20;
/// So many more may be, of clients that have had none for a while. So one client's flood of
/// unanswered flows cannot hide that the others get answers.
const RATE_OF_NEWCOMERS: u64 = 10;
const NEWCOMER_AFTER: Duration = Duration::from_millis(400);
const SAMPLES_LAST: Duration = Duration::from_secs(1);
const BACKEND: [Field; 3] = [Field::Destination, Field::Protocol, Field::DestinationPort];
const SOURCE_PORT: Field = Field::Transport {
    offset: 0,
    length: 2,
};
pub(super) const LEASE: &str = "failover-lease";
/// A dead agent's verdicts lapse after this.
const LEASE_LASTS: Duration = Duration::from_secs(10);
pub(super) const RENEWAL_AFTER: Duration = Duration::from_secs(3);
/// An idle backend's counts go after this, and so cost nothing to read.
const COUNTS_LAST: Duration = Duration::from_secs(5);

/// Packets that go to a backend, or come from it.
#[derive(Clone, Copy)]
pub enum Traffic {
    Asked,
    Heard,
}

pub type Counts = HashMap<L4Addr, u64>;

impl Traffic {
    fn set(self, family: Family) -> String {
        match self {
            Self::Asked => set("asked", family),
            Self::Heard => set("heard", family),
        }
    }

    fn add_set(self, family: Family, contents: &mut Contents) {
        let set = Set::dynamic(&Scope::of_sockets(family).types());
        contents.sets.insert(self.set(family), set);
    }

    /// The fields that name the backend.
    fn key(self) -> [Field; 3] {
        match self {
            Self::Asked => BACKEND,
            Self::Heard => [Field::Source, Field::Protocol, SOURCE_PORT],
        }
    }

    /// Goes on with a rule so that it counts this traffic.
    fn count(self, rule: Rule, family: Family) -> Rule {
        rule.count_by(&self.key(), &self.set(family), COUNTS_LAST)
    }

    pub fn read(self, table: &mut Table) -> Result<Counts> {
        let mut counts = Counts::new();
        for family in FAMILIES {
            table.each_count(&self.set(family), |key, [packets, _]| {
                counts.extend(names::socket_of(key).map(|backend| (backend, packets)));
            })?;
        }
        Ok(counts)
    }
}

fn set(stem: &str, family: Family) -> String {
    format!("{stem}{}", family as u8)
}

/// The original tuples of the last second's samples. [`Traffic::Asked`] counts them by backend.
pub fn samples(table: &mut Table) -> Result<HashSet<Tuple>> {
    let mut tuples = HashSet::new();
    for family in FAMILIES {
        table.each_count(&set(SAMPLES, family), |key, _| {
            tuples.extend(names::tuple_of(key));
        })?;
    }
    Ok(tuples)
}

/// When a frontend's flows are sampled. The backend is known only after DNAT, which ends the NAT
/// chain. So the packet keeps the Service mark until then, where all others have lost it.
#[derive(Clone, Copy)]
pub(super) enum Sampling {
    AfterDnat,
    /// The backends share one backend's samples. It is for flows that may have no DNAT.
    AtOnce,
}

impl Sampling {
    /// For the name of a chain that begins with the [rules](Self::rules).
    pub fn suffix(self) -> &'static str {
        match self {
            Self::AfterDnat => "/sampled",
            Self::AtOnce => "/sampled-at-once",
        }
    }

    pub fn rules(self, node: &Node) -> Vec<Rule> {
        let (mark, sample) = (node.service_mark(), Verdict::Jump(SAMPLING));
        // DNAT routes the host's packet anew, and a routing rule may ask for its exact mark.
        let of_host = Rule::new().is(Field::InputDevice, &[0; 4]);
        match self {
            Self::AfterDnat => vec![
                Rule::new().change_mark(0, mark),
                of_host.has_any_bit(Field::Mark, !mark).then(sample),
            ],
            Self::AtOnce => vec![Rule::new().then(sample)],
        }
    }
}

/// Returns the rule that leads there. It takes the place of the one that clears the Service mark.
pub(super) fn lay_out(node: &Node, contents: &mut Contents) -> Rule {
    let mut sampling = vec![Rule::new().change_mark(node.service_mark(), 0)];
    let mut sampled = Vec::new();
    for family in FAMILIES {
        let (address, socket) = (Datatype::address(family), Scope::of_sockets(family).types());
        let mut add_set = |stem, first: &[Datatype]| {
            let (name, key) = (set(stem, family), [first, &socket].concat());
            contents.sets.insert(name.clone(), Set::dynamic(&key));
            name
        };
        let [by_frontend, by_client] =
            [Field::OriginalDestination, Field::Source].map(|it| [&[it], &BACKEND[..]].concat());
        let paces = add_set("sample-paces", &[address]);
        let newcomers = add_set("newcomer-paces", &[]);
        let clients = add_set("sampled-clients", &[address]);
        let choices = [
            Rule::of(family).limit_by(&by_frontend, &paces, COUNTS_LAST, RATE),
            Rule::of(family)
                .is_not_in(&by_client, &clients)
                .limit_by(&BACKEND, &newcomers, COUNTS_LAST, RATE_OF_NEWCOMERS)
                .update(&by_client, &clients, NEWCOMER_AFTER),
        ];
        sampling.extend(choices.map(|rule| rule.then(Verdict::Goto(SAMPLED))));

        let taken = add_set(SAMPLES, &[address, Datatype::Port]);
        let original = [
            Field::OriginalSource,
            SOURCE_PORT,
            Field::OriginalDestination,
            Field::Protocol,
            Field::OriginalDestinationPort,
        ];
        // `nft` knows the port's type only once it knows the protocol.
        sampled.extend([Protocol::TCP, Protocol::UDP].map(|protocol| {
            let rule = Rule::of(family).protocol(protocol);
            Traffic::Asked.count(rule.update(&original, &taken, SAMPLES_LAST), family)
        }));
        Traffic::Asked.add_set(family, contents);
    }
    let chains = [(SAMPLING, sampling), (SAMPLED, sampled)];
    (contents.chains).extend(chains.map(|(name, rules)| (name.to_owned(), Chain::of(rules))));
    Rule::new()
        .has_any_bit(Field::Mark, node.service_mark())
        .then(Verdict::Jump(SAMPLING))
}

/// Rules that count both kinds of traffic of these backends, in every packet. They are for a table
/// that lasts a few seconds.
pub fn watching(backends: &HashSet<L4Addr>, contents: &mut Contents) -> Vec<Rule> {
    for backend in backends {
        let scope = Scope::of(backend);
        let watched = set("watched", scope.family);
        contents.add_element(&watched, &scope.key(backend), Value::None);
    }
    let mut rules = Vec::new();
    for family in FAMILIES {
        let (watched, key) = (set("watched", family), Scope::of_sockets(family).types());
        let is_translated = Rule::of(family).has_any_bit(Field::Status, status::DNAT);
        for (traffic, rule) in [
            (Traffic::Asked, is_translated),
            (Traffic::Heard, Rule::of(family)),
        ] {
            traffic.add_set(family, contents);
            rules.push(traffic.count(rule.is_in(&traffic.key(), &watched), family));
        }
        contents.sets.insert(watched, Set::of(&key));
    }
    rules
}

pub(super) fn unless_leased(fallback: &str, part: &mut Part<'_>) -> Rule {
    part.set(LEASE, Set::dynamic(&[Datatype::Protocol]));
    Rule::new()
        .is_not_in(&[Field::Protocol], LEASE)
        .then(Verdict::Goto(fallback))
}

pub(super) fn renew_lease(transaction: &mut Transaction) {
    let keys = [Protocol::TCP, Protocol::UDP].map(|it| (vec![it.number], LEASE_LASTS));
    transaction.renew_expiring(LEASE, &keys);
}

/// Whether the table passes over the backends that the maps say it does.
pub fn is_leased() -> Result<bool> {
    Table::open(TABLE)?.has_element(LEASE, &[Protocol::TCP.number])
}
