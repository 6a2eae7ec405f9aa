//! Reads a table back from the kernel.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};

use super::{
    BaseChain, COUNTER_OBJECT, Chain, Contents, Rule, Set, Table, Value,
    attribute::{
        CHAIN_HOOK, CHAIN_NAME, CHAIN_POLICY, CHAIN_TYPE, DATA_VALUE, DATA_VERDICT, ELEMENT_DATA,
        ELEMENT_KEY, ELEMENTS, HOOK_NUMBER, HOOK_PRIORITY, LIST_ITEM, OBJECT_DATA, OBJECT_NAME,
        OBJECT_TYPE, RULE_CHAIN, RULE_EXPRESSIONS, SET_DATA_LENGTH, SET_DATA_TYPE, SET_FLAGS,
        SET_KEY_LENGTH, SET_KEY_TYPE, SET_NAME, TABLE, TABLE_FLAGS, VERDICT_CHAIN,
    },
    elements::Element,
    header,
    operation::{GET_CHAIN, GET_ELEMENTS, GET_OBJECT, GET_RULE, GET_SET, GET_TABLE},
    transaction::write_key,
};
use crate::linux::netlink::{Attributes, Interrupted, Writer, if_present};

impl Table {
    /// Returns `None` if there is no such table, or if it is dormant. Fails if anybody commits
    /// anything meanwhile.
    pub fn read(&mut self) -> Result<Option<Contents>> {
        let name = self.name;
        let contents = self
            .active_handle()
            .and_then(|handle| handle.map(|_| self.read_all()).transpose());
        contents.with_context(|| format!("reading table inet {name}"))
    }

    /// The same, whatever is committed meanwhile. A chain may then be missing, if another table of
    /// this family has lost one.
    pub fn read_despite_commits(&self) -> Result<Option<Contents>> {
        let mut table = Self::open(self.name)?;
        table.takes_gaps = true;
        table.read()
    }

    /// The kernel's number for the table, unless that is missing or dormant. A new table has another.
    pub fn active_handle(&mut self) -> Result<Option<u64>> {
        const DORMANT: u32 = 1;
        const HANDLE: u16 = 4;
        let (name, mut flags, mut handle) = (self.name, DORMANT, 0);
        if_present(self.netlink.ask(
            header(GET_TABLE),
            |request| _ = request.text(TABLE, name),
            |table| {
                flags = table.be32(TABLE_FLAGS).unwrap_or(0);
                handle = table.array(HANDLE).map_or(0, u64::from_be_bytes);
            },
        ))?;
        Ok((flags & DORMANT == 0).then_some(handle))
    }

    /// How many packets each named counter has counted.
    pub fn counters(&mut self) -> Result<BTreeMap<String, u64>> {
        const PACKETS: u16 = 2;
        let mut counters = BTreeMap::new();
        self.each(
            GET_OBJECT,
            |_| {},
            |object| {
                let packets = object
                    .nested(OBJECT_DATA)
                    .array(PACKETS)
                    .map(u64::from_be_bytes);
                if object.be32(OBJECT_TYPE) == Some(COUNTER_OBJECT) {
                    counters.insert(text(object, OBJECT_NAME), packets.unwrap_or(0));
                }
            },
        )?;
        Ok(counters)
    }

    pub fn count_rules(&mut self, chain: &str) -> Result<usize> {
        let mut count = 0;
        self.each(
            GET_RULE,
            |request| _ = request.text(RULE_CHAIN, chain),
            |_| count += 1,
        )?;
        Ok(count)
    }

    pub fn has_element(&mut self, set: &str, key: &[u8]) -> Result<bool> {
        let name = self.name;
        let request = |request: &mut Writer| {
            request.text(TABLE, name).text(SET_NAME, set);
            request.nest(ELEMENTS, |list| {
                _ = list.nest(LIST_ITEM, |element| write_key(element, key));
            });
        };
        Ok(if_present(self.netlink.ask(header(GET_ELEMENTS), request, |_| {}))?.is_some())
    }

    /// Visits the keys of a set that rules [count by](Rule::count_by), with their packets and bytes.
    pub fn each_count(&mut self, set: &str, mut visit: impl FnMut(&[u8], [u64; 2])) -> Result<()> {
        const EXPRESSION: u16 = 7;
        const DATA: u16 = 2;
        const PACKETS_AND_BYTES: [u16; 2] = [2, 1];
        self.each_element(set, |element| {
            let counter = element.nested(EXPRESSION).nested(DATA);
            let count = PACKETS_AND_BYTES.map(|it| counter.array(it).map_or(0, u64::from_be_bytes));
            visit(element.nested(ELEMENT_KEY).nested(DATA_VALUE).0, count);
        })
    }

    /// Visits the attributes of each element of a set.
    pub fn each_element(&mut self, set: &str, mut visit: impl FnMut(Attributes<'_>)) -> Result<()> {
        self.each(
            GET_ELEMENTS,
            |request| _ = request.text(SET_NAME, set),
            |list| {
                list.nested(ELEMENTS)
                    .iter()
                    .for_each(|(_, element)| visit(Attributes(element)));
            },
        )
    }

    fn read_all(&mut self) -> Result<Contents> {
        let mut contents = Contents {
            counters: self.counters()?.into_keys().collect(),
            ..Contents::default()
        };
        self.each(
            GET_CHAIN,
            |_| {},
            |chain| {
                let base = parse_base(chain);
                contents.chains.insert(
                    text(chain, CHAIN_NAME),
                    Chain {
                        base,
                        rules: Vec::new(),
                    },
                );
            },
        )?;
        self.each(
            GET_RULE,
            |_| {},
            |rule| {
                if let Some(chain) = rule
                    .text(RULE_CHAIN)
                    .and_then(|it| contents.chains.get_mut(it))
                {
                    chain
                        .rules
                        .push(Rule::from_bytes(rule.nested(RULE_EXPRESSIONS).0));
                }
            },
        )?;
        self.each(
            GET_SET,
            |_| {},
            |set| {
                contents
                    .sets
                    .extend(parse_set(set).map(|parsed| (text(set, SET_NAME), parsed)));
            },
        )?;
        for (name, _) in contents.sets.iter().filter(|(_, set)| !set.is_dynamic()) {
            let elements = contents.elements.entry(name.clone()).or_default();
            self.each_element(name, |element| {
                if let Some((key, value)) = parse_element(element) {
                    elements.insert(key, value);
                }
            })?;
        }
        Ok(contents)
    }

    /// Not every kind of dump is filtered by the kernel.
    fn each(
        &mut self,
        operation: u8,
        filter: impl FnOnce(&mut Writer),
        mut visit: impl FnMut(Attributes<'_>),
    ) -> Result<()> {
        let name = self.name;
        let dumped = self.netlink.dump_whole(
            header(operation),
            |request| filter(request.text(TABLE, name)),
            |object| {
                if object.text(TABLE) == Some(name) {
                    visit(object);
                }
            },
        );
        match dumped {
            Err(error) if self.takes_gaps && error.is::<Interrupted>() => Ok(()),
            other => if_present(other).map(drop),
        }
    }
}

fn text(object: Attributes<'_>, kind: u16) -> String {
    object.text(kind).unwrap_or_default().to_owned()
}

fn parse_base(chain: Attributes<'_>) -> Option<BaseChain> {
    const ACCEPT: u32 = 1;
    let hook = chain.nested(CHAIN_HOOK);
    Some(BaseChain {
        is_nat: chain.text(CHAIN_TYPE) == Some("nat"),
        hook: hook.be32(HOOK_NUMBER)?,
        priority: hook.be32(HOOK_PRIORITY)?.cast_signed(),
        accepts: chain.be32(CHAIN_POLICY) == Some(ACCEPT),
    })
}

/// Leaves out an anonymous set, which goes with its rule.
fn parse_set(set: Attributes<'_>) -> Option<Set> {
    const ANONYMOUS: u32 = 1;
    let number = |kind| set.be32(kind).unwrap_or(0);
    let data = match number(SET_DATA_TYPE) {
        Set::VERDICT => (Set::VERDICT, 0),
        other => (other, number(SET_DATA_LENGTH)),
    };
    let (flags, key) = (
        number(SET_FLAGS),
        (number(SET_KEY_TYPE), number(SET_KEY_LENGTH)),
    );
    (flags & ANONYMOUS == 0).then_some(Set { flags, key, data })
}

fn parse_element(element: Attributes<'_>) -> Option<Element<'_>> {
    let data = element.nested(ELEMENT_DATA);
    let value = match (
        data.get(DATA_VALUE),
        data.nested(DATA_VERDICT).text(VERDICT_CHAIN),
    ) {
        (Some(bytes), _) => Value::Data(bytes),
        (None, Some(chain)) => Value::Goto(chain),
        (None, None) => Value::None,
    };
    Some((element.nested(ELEMENT_KEY).get(DATA_VALUE)?, value))
}
