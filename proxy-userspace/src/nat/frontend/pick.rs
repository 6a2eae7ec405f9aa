//! The chains that pick one of a frontend's backends.

use std::time::Duration;

use proxy_common::{
    balance::Algorithm,
    counter::Counter,
    hint,
    net::L4Addr,
    service::{EndpointState as State, EndpointStatus},
};

use super::{Frontend, Target};
use crate::{
    linux::nftables::{Datatype, Field, Rule, Set, Verdict},
    model::slots,
    nat::{
        affinity, base, failover,
        layout::{Map, Need, Part},
    },
};

/// What one chain picks from.
struct Choice<'a> {
    chain: String,
    backends: Vec<&'a (L4Addr, EndpointStatus)>,
    /// The number of its first slot in the maps of backends.
    first_slot: u32,
    takes_hints: bool,
    /// The chain that picks instead while no agent vouches for this one.
    fallback: Option<String>,
}

impl Choice<'_> {
    fn add_slots(&self, map: Map, part: &mut Part<'_>) {
        let slots = self.backends.iter().zip(self.first_slot..);
        (part.needs).extend(slots.map(|(it, slot)| Need::Backend(map, slot, it.0)));
    }

    /// Whether its chain has a rule for each hint. Otherwise the backends are in the map of hints
    /// too, which for most Services would double the table.
    fn spells_hints_out(&self) -> bool {
        const MOST_RULES: usize = 64;
        self.takes_hints
            && self.backends.len() <= MOST_RULES
            && (self.backends.windows(2)).all(|pair| pair[0].1.weight == pair[1].1.weight)
    }
}

fn count<T>(items: &[T]) -> u32 {
    u32::try_from(items.len()).unwrap_or(u32::MAX)
}

fn by_slot<'a>(
    set: impl Iterator<Item = &'a (L4Addr, EndpointStatus)>,
) -> Vec<&'a (L4Addr, EndpointStatus)> {
    let set: Vec<_> = set.collect();
    slots::arrange(&set, &slots::of(set.iter().map(|it| &it.0)))
}

fn weight(backends: &[&(L4Addr, EndpointStatus)]) -> u64 {
    backends.iter().map(|(_, it)| u64::from(it.weight)).sum()
}

/// Has the rule match `share` of every `whole` packets. It takes every n-th, which may be too many,
/// and then leaves out every m-th of those, and so on. So turns are spread evenly whatever the numbers.
fn by_chance(rule: Rule, share: u64, whole: u64, is_random: bool) -> Rule {
    let number = |modulus| Field::Number {
        modulus,
        offset: 0,
        is_random,
    };
    let (taken, left_out) = moduli(share, whole);
    let rule = rule.is(number(taken), &[0; 4]);
    left_out
        .into_iter()
        .fold(rule, |rule, every| rule.is_not(number(every), &[0; 4]))
}

fn moduli(share: u64, whole: u64) -> (u32, Vec<u32>) {
    /// That leaves an error of at most one in 65,536.
    const MOST_CORRECTIONS: usize = 4;
    let taken = u32::try_from(whole / share.max(1))
        .unwrap_or(u32::MAX)
        .max(1);
    let (mut wanted, mut matched) = (u128::from(share) * u128::from(taken), u128::from(whole));
    let mut left_out = Vec::new();
    while wanted < matched
        && left_out.len() < MOST_CORRECTIONS
        && let Ok(every) = u32::try_from(matched.div_ceil(matched - wanted))
    {
        left_out.push(every);
        (wanted, matched) = (wanted * u128::from(every), matched * u128::from(every - 1));
    }
    (taken, left_out)
}

impl Frontend<'_> {
    /// Adds the chain that picks from one of the two sets, and that set's backends.
    pub(super) fn pick(&self, is_local: bool, part: &mut Part<'_>) -> Target {
        let service = &self.route.port;
        let (set, view) = if is_local {
            (State::IN_LOCAL_SET, "local")
        } else {
            (State::IN_CLUSTER_SET, "any")
        };
        let members = || service.endpoints.iter();
        let backends = by_slot(members().filter(|(_, it)| it.contains(set)));
        let length = count(&backends);
        let target = |chain: String, word| Target {
            chain,
            word,
            is_served: length > 0,
            is_masqueraded: false,
        };
        if backends.is_empty() {
            let has_any = service.with(State::IN_CLUSTER_SET).next().is_some();
            let chain = base::refusal(if has_any {
                Counter::NoLocalEndpoints
            } else {
                Counter::NoEndpoints
            });
            return target(chain.clone(), chain);
        }
        let hinted = if self.takes_hints() { "-hinted" } else { "" };
        let word = format!("{view}{length}{hinted}");
        let chain = if self.has_own_chains() {
            self.own_name(view)
        } else {
            format!("{}/{word}", self.scope.name("pick"))
        };
        let mut choice = Choice {
            chain: chain.clone(),
            backends,
            first_slot: hint::of_slot(is_local, 0),
            takes_hints: self.takes_hints(),
            fallback: None,
        };
        if members().any(|(_, it)| it.passed_over.sets().contains(set)) {
            let whole = Choice {
                chain: self.own_name(&format!("{view}-unattended")),
                backends: by_slot(members().filter(|(_, it)| it.belongs_in(set))),
                first_slot: hint::of_slot(is_local, length),
                // The programs would go on passing over.
                takes_hints: false,
                fallback: None,
            };
            choice.fallback = Some(whole.chain.clone());
            self.add_choice(whole, part);
        }
        self.add_choice(choice, part);
        target(chain, word)
    }

    fn add_choice(&self, mut choice: Choice<'_>, part: &mut Part<'_>) {
        let is_sticky = self.route.port.affinity > 0;
        if is_sticky {
            for backend in &choice.backends {
                let set = Set::dynamic(&[Datatype::address(self.scope.family)]);
                part.set(&self.clients_of(backend), set);
            }
        } else {
            if choice.takes_hints && !choice.spells_hints_out() {
                choice.add_slots(Map::Hinted, part);
            }
            // Hints follow the programs' order. The table's own picks need equal weights together.
            choice.backends.sort_by_key(|(_, it)| it.weight);
            choice.add_slots(Map::Backends, part);
        }
        let fallback = (choice.fallback.as_ref()).map(|chain| failover::unless_leased(chain, part));
        part.chain(&choice.chain, || {
            let rules = if is_sticky {
                self.sticky_picks(&choice)
            } else {
                self.picks(&choice)
            };
            fallback.into_iter().chain(rules).collect()
        });
    }

    /// There is a rule for each weight, which takes its share of what those before it have left.
    fn picks(&self, choice: &Choice<'_>) -> Vec<Rule> {
        let is_random = self.route.port.algorithm != Algorithm::ROUND_ROBIN;
        let among = |rule, offset, modulus| {
            self.dnat_by(
                rule,
                Field::Number {
                    modulus,
                    offset,
                    is_random,
                },
            )
        };
        let mut rules = Vec::new();
        if choice.spells_hints_out() {
            let with = |priority: u32| self.rule().is(Field::Priority, &priority.to_ne_bytes());
            // Most packets have no hint.
            rules.push(among(with(0), choice.first_slot, count(&choice.backends)));
            let slots = (choice.first_slot..).take(choice.backends.len());
            rules.extend(slots.map(|slot| among(with(slot), slot, 1)));
        } else if choice.takes_hints {
            rules.push(self.dnat_by(self.rule(), Field::Priority));
        }
        let (mut slot, mut left) = (choice.first_slot, weight(&choice.backends));
        for equals in choice.backends.chunk_by(|a, b| a.1.weight == b.1.weight) {
            let (share, mut rule) = (weight(equals), self.rule());
            if share < left {
                rule = by_chance(rule, share, left, is_random);
            }
            rules.push(among(rule, slot, count(equals)));
            (slot, left) = (slot + count(equals), left - share);
        }
        // A packet that is between two rules while a commit shortens the list finds the first.
        if choice.backends.len() > 1 {
            rules.push(among(self.rule(), choice.first_slot, 1));
        }
        rules.push(Rule::new().then(Verdict::Drop));
        rules
    }

    /// The set of the clients that stick to a backend. It goes when the backend does. One that is
    /// passed over gets another, so that its clients stay where they have moved to.
    fn clients_of(&self, (backend, member): &(L4Addr, EndpointStatus)) -> String {
        let name = affinity::set(&self.route.port.name, backend);
        let is_in_use = member.intersects(State::IN_ANY_SET);
        name + if is_in_use { "" } else { "-unattended" }
    }

    fn sticky_picks(&self, choice: &Choice<'_>) -> Vec<Rule> {
        let (service, backends) = (&self.route.port, &choice.backends);
        let sets: Vec<_> = backends.iter().map(|it| self.clients_of(it)).collect();
        let start = || self.rule().protocol(self.socket.protocol);
        let send = |rule: Rule, index: usize| {
            let (backend, _) = backends[index];
            rule.dnat(backend.address.ip(), backend.port)
        };
        let timeout = Duration::from_millis(service.affinity.into());
        let mut rules = Vec::new();
        let mut add = |matching: &dyn Fn(usize, &str) -> Rule| {
            rules.extend(sets.iter().enumerate().map(|(index, set)| {
                send(
                    matching(index, set).update(&[Field::Source], set, timeout),
                    index,
                )
            }));
        };
        add(&|_, set| start().is_in(&[Field::Source], set));
        if choice.takes_hints {
            let slot = |index| choice.first_slot + count(&backends[..index]);
            add(&|index, _| start().is(Field::Priority, &slot(index).to_ne_bytes()));
        }
        // Each backend takes its share of what those before it have left.
        let share = |index: usize, is_random| {
            let (own, left) = (backends[index].1.weight, weight(&backends[index..]));
            by_chance(start(), own.into(), left, is_random)
        };
        add(&|index, _| share(index, service.algorithm != Algorithm::ROUND_ROBIN));
        // With full sets, a new client is served without affinity.
        rules.extend((0..backends.len()).map(|index| send(share(index, true), index)));
        rules
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_moduli_give_the_share(share in 1..1_u32 << 31, rest in 0..1_u32 << 31, shift in 0..31_u32) {
            let share = u32::max(share >> shift, 1);
            let whole: u32 = share + rest;
            let (taken, left_out) = moduli(share.into(), whole.into());
            let kept: f64 = left_out.iter().map(|&it| 1.0 - 1.0 / f64::from(it)).product();
            let ratio = kept / f64::from(taken) * f64::from(whole) / f64::from(share);
            prop_assert!((ratio - 1.0).abs() < 2e-5, "{taken} {left_out:?}");
        }
    }

    #[test]
    fn equal_weights_take_one_modulus() {
        assert_eq!(moduli(100, 300), (3, vec![]));
    }
}
