//! Decides whether a table gives one verdict to all flows that have the same device, client,
//! frontend and backend. It allows only what it knows to be harmless.
//!
//! It follows each kind of packet through the chains. So a rule does no harm where no packet gets
//! to it, as after a rule that accepts all established flows.

use std::{collections::HashMap, iter};

use crate::linux::firewall::forwarding::{
    ALL, Base, FIRST, LATER, Packets, REPLIES, Rule, Table, Term, Verdict,
};

/// Later packets of the client that may have gone another way than its first. That the first was
/// answered does not show that these would pass.
const STRAYS: Packets = 8;

/// Linux gives clients their ports from here on.
const EPHEMERAL: u16 = 32768;
/// How many rules after a log the drop is looked for.
const LOOKAHEAD: usize = 16;
const DEEPEST: usize = 64;

/// Returns the highest client port that some rule singles out, or else names the rule in the way.
pub fn judge(table: &Table) -> Result<u16, String> {
    let mut highest_port = 0;
    for base in &table.bases {
        let mut walk = Walk {
            table,
            base,
            highest_port,
            seen: HashMap::new(),
        };
        let packets = if base.is_nat { FIRST } else { ALL };
        let left = walk.chain(&base.chain, packets, base.drops, 0)?;
        if base.drops && left & STRAYS != 0 {
            let (table, chain) = (&table.title, base.chain.escape_debug());
            return Err(format!("{table}, chain {chain}: its policy {DROPS_STRAYS}"));
        }
        highest_port = walk.highest_port;
    }
    Ok(highest_port)
}

const DROPS_STRAYS: &str = "may drop a flow after its first answer";

struct Walk<'a> {
    table: &'a Table,
    base: &'a Base,
    highest_port: u16,
    /// The outcomes of [`Self::chain`].
    seen: HashMap<(&'a str, Packets, bool), Packets>,
}

/// The packets that pass a rule's matches.
#[derive(Default)]
struct Matched<'a> {
    may: Packets,
    must: Packets,
    /// Those that its matches on conntrack's state would let on.
    by_state: Packets,
    acts: bool,
    verdict: Option<&'a Verdict>,
}

impl<'a> Walk<'a> {
    fn rules(&self, chain: &str) -> &'a [Rule] {
        self.table.chains.get(chain).map_or(&[], Vec::as_slice)
    }

    /// Gives the packets that may return from the chain. It `is_doomed` if all of those are dropped.
    fn chain(
        &mut self,
        chain: &'a str,
        packets: Packets,
        is_doomed: bool,
        depth: usize,
    ) -> Result<Packets, String> {
        if let Some(&returned) = self.seen.get(&(chain, packets, is_doomed)) {
            return Ok(returned);
        }
        let (table, rules) = (self.table, self.rules(chain));
        let (mut left, mut returned) = (packets, 0);
        for (index, rule) in rules.iter().enumerate() {
            let blame = |why: &str| {
                let (chain, number) = (chain.escape_debug(), rule.number);
                format!(
                    "{}, chain {chain}, {} {number} {why}",
                    table.title, table.numbering
                )
            };
            let after = &rules[index + 1..];
            let matched =
                (self.matched(rule, left, after, is_doomed)).map_err(|why| blame(&why))?;
            let Matched { mut may, must, .. } = matched;
            let (takes_first, takes_later) =
                (matched.by_state & FIRST != 0, matched.by_state & LATER != 0);
            if !takes_first {
                may = astray(may);
            }
            if takes_first
                && !takes_later
                && matched.acts
                && may != 0
                && matched.verdict != Some(&Verdict::Drop)
            {
                left = astray(left);
            }
            let Some(verdict) = matched.verdict.filter(|_| may != 0) else {
                continue;
            };
            left &= !must;
            match verdict {
                Verdict::Drop if may & STRAYS != 0 => return Err(blame(DROPS_STRAYS)),
                Verdict::Accept | Verdict::Drop => {}
                Verdict::Return => returned |= may,
                _ if depth == DEEPEST => return Err(blame("leads through too many chains")),
                Verdict::Goto(to) => returned |= self.chain(to, may, is_doomed, depth + 1)?,
                Verdict::Jump(to) => {
                    let ends_in_drop = self.is_dropped(&rule.terms, &[], after, is_doomed);
                    left |= self.chain(to, may, ends_in_drop, depth + 1)?;
                }
            }
        }
        self.seen
            .insert((chain, packets, is_doomed), left | returned);
        Ok(left | returned)
    }

    /// Fails, with the reason, if the rule may do one thing to a flow and another to its like.
    fn matched(
        &mut self,
        rule: &'a Rule,
        packets: Packets,
        after: &[Rule],
        is_doomed: bool,
    ) -> Result<Matched<'a>, String> {
        let mut it = Matched {
            may: packets,
            must: packets,
            by_state: ALL,
            ..Matched::default()
        };
        for (index, term) in rule.terms.iter().enumerate() {
            if it.may == 0 {
                break;
            }
            let (before, rest) = (&rule.terms[..index], &rule.terms[index + 1..]);
            match term {
                Term::Steady(_) | Term::Varies(..) | Term::Port(_) => it.must = 0,
                Term::Never => (it.may, it.must) = (0, 0),
                Term::States(_) if !self.base.is_tracked => {
                    return Err("asks for conntrack's state before conntrack has run".to_owned());
                }
                &Term::States(states) => {
                    it.by_state &= states;
                    it.may &= with_strays(states);
                    it.must &= it.may;
                }
                Term::Log if self.is_dropped(before, rest, after, is_doomed) => {}
                Term::Log => return Err("logs flows that may be accepted".to_owned()),
                Term::Other(name) => return Err(format!("uses {}", name.escape_debug())),
                Term::Change | Term::Verdict(_) => {
                    self.check(before, it.may)?;
                    it.acts = true;
                    if let Term::Verdict(verdict) = term {
                        it.verdict = Some(verdict);
                        break;
                    }
                }
            }
        }
        Ok(it)
    }

    /// Checks the matches that lead `packets` to an action.
    fn check(&mut self, matches: &[Term], packets: Packets) -> Result<(), String> {
        let varying = matches.iter().find_map(|term| match *term {
            Term::Varies(kinds, by) if with_strays(kinds) & packets != 0 => Some(by),
            _ => None,
        });
        if let Some(by) = varying {
            return Err(format!("depends on {by}"));
        }
        for term in matches.iter().filter(|_| packets & REPLIES != 0) {
            match *term {
                Term::Port(EPHEMERAL..) => {
                    return Err("depends on the port that a reply goes to".to_owned());
                }
                Term::Port(port) => self.highest_port = self.highest_port.max(port),
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether a packet that has passed `known` is sure to be dropped, by the `rest` of its rule or
    /// by those `after` it.
    fn is_dropped(&self, known: &[Term], rest: &[Term], after: &[Rule], is_doomed: bool) -> bool {
        // A change may have undone a match.
        let known = if known.contains(&Term::Change) {
            &[]
        } else {
            known
        };
        let is_sure = |term: &Term| match term {
            Term::Log => true,
            // A port's match comes with a steady one, which tells it from others.
            Term::Steady(_) | Term::States(_) | Term::Port(_) => known.contains(term),
            _ => false,
        };
        let following = iter::once(rest).chain(after.iter().map(|rule| &rule.terms[..]));
        for terms in following.take(LOOKAHEAD) {
            match terms.split_last() {
                Some((Term::Verdict(Verdict::Drop), matches)) if matches.iter().all(is_sure) => {
                    return true;
                }
                _ if terms.iter().all(|term| self.lets_nothing_out(term, true)) => {}
                _ => return false,
            }
        }
        is_doomed && after.len() < LOOKAHEAD
    }

    /// Whether a packet is dropped after `term`, or else goes on unchanged.
    fn lets_nothing_out(&self, term: &Term, may_jump: bool) -> bool {
        match term {
            Term::Verdict(Verdict::Jump(to)) => {
                let rules = self.rules(to);
                let mut terms = rules.iter().flat_map(|rule| &rule.terms);
                may_jump
                    && rules.len() < LOOKAHEAD
                    && terms.all(|it| self.lets_nothing_out(it, false))
            }
            Term::Verdict(verdict) => *verdict == Verdict::Drop,
            Term::Change | Term::Other(_) => false,
            _ => true,
        }
    }
}

fn with_strays(packets: Packets) -> Packets {
    packets | if packets & LATER == 0 { 0 } else { STRAYS }
}

fn astray(packets: Packets) -> Packets {
    with_strays(packets) & !LATER
}
