//! Reads and writes conntrack's settings, and remembers what each was before.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};

use crate::bpf::records::Records;

/// A module's parameter. Every other name is that of a sysctl, after `nf_conntrack_`.
pub const HASH_SIZE: &str = "hashsize";
const HASH_SIZE_PATH: &str = "sys/module/nf_conntrack/parameters/hashsize";

pub struct Sysctls {
    root: PathBuf,
    /// By name: the value that Sluice first found, then those before and after its last write.
    records: Records,
    pub warnings: Vec<String>,
}

impl Sysctls {
    pub fn of_node() -> Self {
        Self {
            root: "/".into(),
            records: Records::of("sysctls"),
            warnings: Vec::new(),
        }
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        let text = fs::read_to_string(self.path(name)).ok()?;
        text.trim().parse().ok()
    }

    /// Returns whether the value was written. A node without conntrack has nothing to set.
    pub fn set(&mut self, name: &str, value: u64) -> bool {
        let Some(now) = self.get(name).filter(|&now| now != value) else {
            return false;
        };
        let original = self.original(name).unwrap_or(now);
        // Nothing is recorded for a file that is read-only, as all are in a container.
        let outcome = (fs::File::options().write(true).open(self.path(name))).and_then(|_| {
            if let Err(error) = self.records.put(name, &format!("{original} {now} {value}")) {
                let warning = format!("`sluice cleanup` will not restore {name}: {error:#}");
                self.warnings.push(warning);
            }
            fs::write(self.path(name), value.to_string())
        });
        if let Err(error) = &outcome {
            self.warnings.push(format!(
                "conntrack cannot be set up from here: {error}; on the node, run `{}`",
                command(name, value)
            ));
        }
        outcome.is_ok()
    }

    /// What to go back to, unless the present value is somebody else's.
    fn original(&self, name: &str) -> Option<u64> {
        let (record, now) = (self.records.get(name)?, self.get(name)?);
        let mut values = record.split(' ').filter_map(|value| value.parse().ok());
        let original = values.next()?;
        values.any(|ours| ours == now).then_some(original)
    }

    pub fn restore(&self, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        let mut left = Vec::new();
        for name in self
            .records
            .all()
            .into_keys()
            .filter(|name| is_wanted(name))
        {
            let original = self.original(&name);
            if let Some(original) = original.filter(|&value| Some(value) != self.get(&name))
                && let Err(error) = fs::write(self.path(&name), original.to_string())
            {
                left.push(format!("`{}` ({error})", command(&name, original)));
            } else {
                self.records.remove(&name)?;
            }
        }
        ensure!(
            left.is_empty(),
            "conntrack's settings cannot be restored from here: on the node, run {}",
            left.join(", ")
        );
        Ok(())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.join(match name {
            HASH_SIZE => HASH_SIZE_PATH.to_owned(),
            _ => format!("proc/sys/net/netfilter/nf_conntrack_{name}"),
        })
    }

    #[cfg(test)]
    pub fn of_files(values: &[(&str, u64)]) -> (Self, tempfile::TempDir) {
        let root = tempfile::tempdir().unwrap();
        let sysctls = Self {
            root: root.path().to_owned(),
            records: Records::within(&root.path().join("records")),
            warnings: Vec::new(),
        };
        for (name, value) in values {
            let path = sysctls.path(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{value}\n")).unwrap();
        }
        (sysctls, root)
    }
}

fn command(name: &str, value: u64) -> String {
    match name {
        HASH_SIZE => format!("echo {value} > /{HASH_SIZE_PATH}"),
        _ => format!("sysctl -w net.netfilter.nf_conntrack_{name}={value}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_value_comes_back_unless_someone_else_has_set_a_later_one() {
        let (mut sysctls, _root) = Sysctls::of_files(&[("twice", 1), ("theirs", 1), ("both", 1)]);
        for name in ["twice", "theirs", "both"] {
            sysctls.set(name, 2);
        }
        for name in ["theirs", "both"] {
            fs::write(sysctls.path(name), "7").unwrap();
        }
        sysctls.set("twice", 3);
        sysctls.set("both", 3);
        sysctls.restore(|_| true).unwrap();
        let restored = ["twice", "theirs", "both"].map(|name| sysctls.get(name));
        assert_eq!(restored, [1, 7, 7].map(Some));
    }
}
