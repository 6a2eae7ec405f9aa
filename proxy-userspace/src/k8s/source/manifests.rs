//! Reads objects from a folder of files, and again when it changes.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, mem,
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use futures::{FutureExt as _, StreamExt as _};
use inotify::{Inotify, WatchMask};
use ipnet::IpNet;
use tracing::{error, warn};

use super::Changes;
use crate::{
    input::{document, document::Document},
    model::{
        Name, Object, Problems,
        cluster::{Change, Update},
        node::{Node, NodeObject, ServiceCidrObject},
        service::{Service, ServiceObject},
        slice::{Slice, SliceObject},
    },
};

/// An editor's save is several events, with the file missing or empty in between.
const SETTLE: Duration = Duration::from_millis(50);
/// For what inotify does not tell: a link's target changing, or the folder being replaced.
const POLL: Duration = Duration::from_secs(5);

/// Returns only when nobody listens to `changes` any more.
pub async fn watch(folder: PathBuf, node: String, changes: Changes) -> Result<()> {
    let context = || format!("--manifests {}", folder.display());
    let mut events = Inotify::init()?.into_event_stream([0; 4096])?;
    let mask = WatchMask::CLOSE_WRITE | WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE;
    events.watches().add(&folder, mask).with_context(context)?;
    let mut files = Files::default();
    let log = &mut |problem: String| error!("{problem}");
    files.reload(&folder, log).with_context(context)?;
    let mut is_readable = true;
    loop {
        for change in files.merged(log).into_changes(&node) {
            changes.send(change).await?;
        }
        loop {
            if tokio::time::timeout(POLL, events.next()).await.is_ok() {
                tokio::time::sleep(SETTLE).await;
                while let Some(Some(_)) = events.next().now_or_never() {}
            }
            let watched = events
                .watches()
                .add(&folder, mask)
                .map_err(anyhow::Error::from);
            let reloaded = watched.and_then(|_| files.reload(&folder, log));
            let was_readable = mem::replace(&mut is_readable, reloaded.is_ok());
            match reloaded {
                Ok(true) => break,
                Err(error) if was_readable => {
                    error!("{}: {error:#}; its last good state stays", context());
                }
                _ => {}
            }
        }
    }
}

/// What the folder holds now. It fails for any problem in a file, since a running agent may have an
/// earlier state of that file.
pub fn list(folder: &Path, node: &str) -> Result<[Change; 5]> {
    let (mut files, mut first) = (Files::default(), None);
    let keep_first = &mut |problem| _ = first.get_or_insert(problem);
    files
        .reload(folder, keep_first)
        .with_context(|| format!("--manifests {}", folder.display()))?;
    let objects = files.merged(keep_first);
    match first {
        Some(problem) => bail!(problem),
        None => Ok(objects.into_changes(node)),
    }
}

/// The objects of one file, or of several.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Objects {
    services: BTreeMap<Name, Service>,
    slices: BTreeMap<Name, Slice>,
    nodes: BTreeMap<Name, Node>,
    service_cidrs: BTreeMap<Name, Vec<IpNet>>,
    /// The names of Endpoints objects, which are not served.
    endpoints: BTreeSet<Name>,
}

/// Tells one version of a file from the next: its inode, size and time of change.
type Stamp = (u64, u64, i64, i64);

#[derive(Default)]
struct Files(BTreeMap<PathBuf, (Option<Stamp>, Objects)>);

impl Files {
    /// Returns whether any file has changed.
    fn reload(&mut self, folder: &Path, report: &mut dyn FnMut(String)) -> Result<bool> {
        let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
        let mut paths = paths.collect::<Result<Vec<_>>>()?;
        paths.retain(|path| is_manifest(path));
        paths.sort();
        let before = self.0.len();
        self.0.retain(|path, _| paths.binary_search(path).is_ok());
        let mut changed = self.0.len() != before;
        for path in paths {
            let stamp = fs::metadata(&path)
                .ok()
                .map(|m| (m.ino(), m.size(), m.ctime(), m.ctime_nsec()));
            let last = self.0.get(&path);
            if last.is_some_and(|(last_stamp, _)| *last_stamp == stamp) {
                continue;
            }
            let last = last.map(|(_, objects)| objects.clone()).unwrap_or_default();
            let objects = read(&path, &last, report).unwrap_or_else(|error| {
                report(format!(
                    "{}: {error:#}; the file's last good state stays",
                    quoted(&path)
                ));
                last
            });
            self.0.insert(path, (stamp, objects));
            changed = true;
        }
        Ok(changed)
    }

    fn merged(&self, report: &mut dyn FnMut(String)) -> Objects {
        fn merge<T: Clone>(
            all: &mut BTreeMap<Name, T>,
            more: &BTreeMap<Name, T>,
            kind: &str,
            path: &Path,
        ) {
            for (name, object) in more {
                if all.insert(name.clone(), object.clone()).is_some() {
                    warn!("{path:?}: {kind} {name} is in an earlier file too, and this one counts");
                }
            }
        }
        let mut all = Objects::default();
        for (path, (_, objects)) in &self.0 {
            merge(
                &mut all.services,
                &objects.services,
                ServiceObject::KIND,
                path,
            );
            merge(&mut all.slices, &objects.slices, SliceObject::KIND, path);
            merge(&mut all.nodes, &objects.nodes, NodeObject::KIND, path);
            merge(
                &mut all.service_cidrs,
                &objects.service_cidrs,
                ServiceCidrObject::KIND,
                path,
            );
        }
        // A dump of a cluster has slices beside its Endpoints, and then nothing is missing.
        let sliced: BTreeSet<_> = all.slices.values().map(|slice| &slice.service).collect();
        for (path, (_, objects)) in &self.0 {
            for name in &objects.endpoints {
                if all.services.contains_key(name) && !sliced.contains(name) {
                    report(format!(
                        "{}: Endpoints {name} is not read: write an EndpointSlice \
                         (discovery.k8s.io/v1) with `addressType`, `ports`, `endpoints`, and the \
                         label `kubernetes.io/service-name: {}`",
                        quoted(path),
                        name.name.escape_debug()
                    ));
                }
            }
        }
        all
    }
}

/// Leaves out what editors leave behind, and the hidden folders of a mounted ConfigMap.
fn is_manifest(path: &Path) -> bool {
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    let extension = name.rsplit_once('.').map(|(_, extension)| extension);
    !name.starts_with(['.', '#', '~']) && matches!(extension, Some("yaml" | "yml" | "json"))
}

fn quoted(path: &Path) -> String {
    format!("{:?}", path.to_string_lossy())
}

fn read(path: &Path, last: &Objects, report: &mut dyn FnMut(String)) -> Result<Objects> {
    if !fs::metadata(path)?.is_file() {
        bail!("not a file");
    }
    let mut objects = Objects::default();
    let mut is_damaged = false;
    for document in document::read(path)? {
        objects.add(&document, None, last, &mut |message| {
            report(format!("{}: {message}", quoted(path)));
        });
        is_damaged |= is_nameless(&document);
    }
    if is_damaged {
        objects.fill_in_from(last);
    }
    Ok(objects)
}

/// Other kinds are skipped without a word, and a slip of the keyboard must not pass for one.
fn is_misspelt(kind: &str) -> bool {
    let ours = [
        ServiceObject::KIND,
        SliceObject::KIND,
        NodeObject::KIND,
        ServiceCidrObject::KIND,
        "List",
    ];
    !kind
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        || ours
            .iter()
            .any(|ours| kind != *ours && kind.eq_ignore_ascii_case(ours))
}

/// Such a document may be what is left of any object that the file had.
fn is_nameless(document: &Document) -> bool {
    let has_name = |object: &Document| {
        object
            .get("metadata")
            .and_then(|m| m.text("name"))
            .is_some()
    };
    match (document.text("kind"), document.get("items")) {
        (None, _) => true,
        (Some(kind), _) if is_misspelt(kind) => true,
        (Some("List"), Some(items)) => items.items().iter().any(is_nameless),
        (Some(_), Some(items)) => !items.items().iter().all(has_name),
        (Some(_), None) => !has_name(document),
    }
}

impl Objects {
    /// Adds an object or a list of them. One that cannot be used stays as it is in `last`.
    pub fn add(
        &mut self,
        document: &Document,
        implied_kind: Option<&str>,
        last: &Self,
        report: &mut dyn FnMut(String),
    ) {
        let Some(kind) = document.text("kind").or(implied_kind) else {
            return report(format!(
                "line {}: not a Kubernetes object: it has no kind",
                document.line()
            ));
        };
        if is_misspelt(kind) {
            return report(format!(
                "line {}: kind: {kind:?} is misspelt",
                document.line_of("kind")
            ));
        }
        // Knative's Service, for one, is of another group.
        let group = document
            .text("apiVersion")
            .and_then(|version| version.split_once('/'));
        let is = |known_kind, known_group| {
            kind == known_kind && group.is_none_or(|(group, _)| group == known_group)
        };
        if let Some(items) = document.get("items")
            && let Some(item_kind) = kind.strip_suffix("List")
        {
            for item in items.items() {
                self.add(
                    item,
                    Some(item_kind).filter(|kind| !kind.is_empty()),
                    last,
                    report,
                );
            }
        } else if is(ServiceObject::KIND, ServiceObject::GROUP) {
            add::<ServiceObject>(document, &mut self.services, &last.services, report);
        } else if is(SliceObject::KIND, SliceObject::GROUP) {
            add::<SliceObject>(document, &mut self.slices, &last.slices, report);
        } else if is("Endpoints", ServiceObject::GROUP) {
            self.endpoints.insert(name_of::<ServiceObject>(document));
        } else if is(NodeObject::KIND, NodeObject::GROUP) {
            add::<NodeObject>(document, &mut self.nodes, &last.nodes, report);
        } else if is(ServiceCidrObject::KIND, ServiceCidrObject::GROUP) {
            add::<ServiceCidrObject>(
                document,
                &mut self.service_cidrs,
                &last.service_cidrs,
                report,
            );
        }
    }

    fn fill_in_from(&mut self, last: &Self) {
        fn fill<T: Clone>(objects: &mut BTreeMap<Name, T>, last: &BTreeMap<Name, T>) {
            *objects = last.clone().into_iter().chain(mem::take(objects)).collect();
        }
        fill(&mut self.services, &last.services);
        fill(&mut self.slices, &last.slices);
        fill(&mut self.nodes, &last.nodes);
        fill(&mut self.service_cidrs, &last.service_cidrs);
    }

    /// A folder need not describe its node.
    pub fn into_changes(mut self, node: &str) -> [Change; 5] {
        let name = Name::new("", node);
        let peers = self.nodes.iter();
        let peers = peers
            .map(|(name, node)| (name.clone(), node.as_peer.clone()))
            .collect();
        let node = self.nodes.remove(&name).unwrap_or_default();
        [
            Change::Peers(Update::Listed(peers)),
            Change::Node(Update::Listed([(name, node)].into())),
            Change::ServiceCidrs(Update::Listed(self.service_cidrs)),
            Change::Slices(Update::Listed(self.slices)),
            Change::Services(Update::Listed(self.services)),
        ]
    }
}

fn name_of<O: Object>(document: &Document) -> Name {
    let metadata = |field| document.get("metadata")?.text(field);
    O::named(metadata("namespace"), metadata("name"))
}

fn add<O: Object>(
    document: &Document,
    objects: &mut BTreeMap<Name, O::Compact>,
    last: &BTreeMap<Name, O::Compact>,
    report: &mut dyn FnMut(String),
) {
    let name = name_of::<O>(document);
    let mut problems = Problems::default();
    let decoded = document
        .decode::<O>()
        .map_err(|problem| problems.0.push(problem));
    let compact = match decoded
        .ok()
        .and_then(|object| object.compact(&mut problems))
    {
        None if !problems.0.is_empty() => last.get(&name).cloned(),
        compact => compact,
    };
    for problem in problems.0 {
        report(format!(
            "line {}: {} {name}: {problem}",
            document.line_of(&problem.field),
            O::KIND
        ));
    }
    if let Some(compact) = compact
        && objects.insert(name.clone(), compact).is_some()
    {
        report(format!(
            "line {}: {} {name} is given twice, and this one counts",
            document.line(),
            O::KIND
        ));
    }
}
