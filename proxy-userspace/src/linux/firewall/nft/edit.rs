//! Changes a table of iptables-nft.
//!
//! Marks and ports are written as match extensions, which every version of iptables reads. Newer
//! ones write native expressions for them, but an older one would list such a rule without its
//! condition. A comment is the rule's user data, which they all read too, and no packet pays for.

use anyhow::{Context as _, Result};
use proxy_common::net::Family;
use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE};

use super::{
    ACCEPT, CHAIN_NAME, COMMENT, DATA_VALUE, DATA_VERDICT, DELETE_CHAIN, DELETE_RULE, DROP,
    EXPRESSION_DATA, EXPRESSION_NAME, LIST_ELEMENT, NEW_CHAIN, NEW_RULE, RULE_CHAIN,
    RULE_EXPRESSIONS, RULE_HANDLE, RULE_USER_DATA, Table,
};
use crate::linux::{
    firewall::{Condition, Edit, NewRule, Table as _, Target, Verdict, matches},
    netlink::{Netlink, Writer},
};

const RULE_COMPAT: u16 = 5;
const RULE_POSITION: u16 = 6;
const JUMP: u32 = (-3_i32).cast_unsigned();

impl Table {
    /// Returns whether there was anything to do.
    pub(super) fn apply(&self, edit: &Edit) -> Result<bool> {
        if edit.is_empty() {
            return Ok(false);
        }
        let mut change = self.change();
        let family = || self.family().context("iptables has no such table");
        for (chain, rules) in &edit.filled {
            change.add(NEW_CHAIN, NLM_F_CREATE, |new| {
                new.text(CHAIN_NAME, chain);
            });
            change.add(DELETE_RULE, 0, |all| _ = all.text(RULE_CHAIN, chain));
            let family = family()?;
            for rule in rules {
                change.add(NEW_RULE, NLM_F_CREATE | NLM_F_APPEND, |new| {
                    write(new.text(RULE_CHAIN, chain), rule, family);
                });
            }
        }
        for insertion in &edit.inserted {
            let family = family()?;
            let side = insertion.after.map_or(0, |_| NLM_F_APPEND);
            change.add(NEW_RULE, NLM_F_CREATE | side, |new| {
                if let Some(handle) = insertion.after {
                    new.put(RULE_POSITION, handle.to_be_bytes());
                }
                write(
                    new.text(RULE_CHAIN, insertion.chain),
                    &insertion.rule,
                    family,
                );
            });
        }
        for (chain, handle) in &edit.removal.rules {
            change.add(DELETE_RULE, 0, |rule| {
                rule.text(RULE_CHAIN, chain)
                    .put(RULE_HANDLE, handle.to_be_bytes());
            });
        }
        // The chains jump to each other, so all are emptied before any is deleted.
        for (operation, name) in [(DELETE_RULE, RULE_CHAIN), (DELETE_CHAIN, CHAIN_NAME)] {
            for chain in &edit.removal.chains {
                change.add(operation, 0, |object| _ = object.text(name, chain));
            }
        }
        change.commit(&mut Netlink::netfilter()?).map(|()| true)
    }
}

/// The numbers are each expression's own attributes.
fn write(attributes: &mut Writer, rule: &NewRule, family: Family) {
    const REGISTER: u32 = 1;
    const PROTOCOL: u32 = 16;

    let is_tcp = matches!(rule.condition, Condition::TcpPort(_));
    if is_tcp {
        // The `tcp` match refuses a rule that does not declare its protocol.
        attributes.nest(RULE_COMPAT, |compat| {
            compat.be32(1, matches::TCP.into()).be32(2, 0);
        });
    }
    let comment = [rule.comment.as_bytes(), &[0]].concat();
    if let Ok(length) = u8::try_from(comment.len()) {
        attributes.put(RULE_USER_DATA, [&[COMMENT, length][..], &comment].concat());
    }
    attributes.nest(RULE_EXPRESSIONS, |list| {
        if is_tcp {
            expression(list, "meta", |data| {
                data.be32(1, REGISTER).be32(2, PROTOCOL);
            });
            expression(list, "cmp", |data| {
                data.be32(1, REGISTER).be32(2, 0);
                data.nest(3, |value| _ = value.put(DATA_VALUE, [matches::TCP]));
            });
        }
        if let Some(found) = matches::of_condition(rule.condition) {
            extension(list, "match", found);
        }
        expression(list, "counter", |_| {});
        match rule.target {
            Target::Verdict(Verdict::Accept) => verdict(list, ACCEPT, None),
            Target::Verdict(Verdict::Drop) => verdict(list, DROP, None),
            Target::Jump(chain) => verdict(list, JUMP, Some(chain)),
            Target::Action(action) => extension(list, "target", matches::target(action, family)),
        }
    });
}

fn extension(list: &mut Writer, kind: &str, it: matches::Extension) {
    expression(list, kind, |data| {
        data.text(1, it.name)
            .be32(2, it.revision.into())
            .put(3, it.info);
    });
}

fn verdict(list: &mut Writer, code: u32, chain: Option<&str>) {
    expression(list, "immediate", |data| {
        data.be32(1, 0).nest(2, |value| {
            value.nest(DATA_VERDICT, |verdict| {
                verdict.be32(1, code);
                if let Some(chain) = chain {
                    verdict.text(2, chain);
                }
            });
        });
    });
}

fn expression(list: &mut Writer, name: &str, data: impl FnOnce(&mut Writer)) {
    list.nest(LIST_ELEMENT, |element| {
        element
            .text(EXPRESSION_NAME, name)
            .nest(EXPRESSION_DATA, data);
    });
}
