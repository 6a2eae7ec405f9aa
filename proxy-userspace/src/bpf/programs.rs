//! Loads the embedded object over the pinned maps, and its programs as they are needed.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
};

use anyhow::{Context as _, Result, anyhow, ensure};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    programs::{Program, ProgramError, ProgramFd, SchedClassifier, TestRun as _, TestRunOptions},
};
use aya_log::EbpfLogger;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use proxy_common::LAYOUT_VERSION;
use rustix::thread::{CapabilitySet, capabilities};
use tokio::io::{Interest, unix::AsyncFd};
use tracing::Level;

use super::{
    growth::GROWING,
    maps::{self, Maps},
    migration::{Migration, Pinned},
    pins::{self, Lock},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/datapath.o"));

static LEAN_LOADER: Mutex<Option<EbpfLoader<'static>>> = Mutex::new(None);

pub const INGRESS: &str = "sluice_in";
pub const EGRESS: &str = "sluice_out";
pub const INGRESS_L3: &str = "sluice_in_l3";
pub const EGRESS_L3: &str = "sluice_out_l3";
const XDP: &str = "sluice_xdp";
/// Is never attached. The CLI runs it.
pub const EXPLAIN: &str = "sluice_explain";
/// Nor are these two, which the agent runs.
pub const PROMOTE: &str = "sluice_promote";
pub const RESEND: &str = "sluice_resend";

/// Maps and programs that the node knows nothing of yet.
pub struct Loaded {
    object: Ebpf,
    wanted_flows: u32,
    found: Pinned,
    is_migration: bool,
}

impl Loaded {
    /// Loads the programs that this node needs. That changes nothing and takes no lock, so a
    /// failure leaves the old programs, and the old agent, serving. A node that has none has
    /// nothing to lose, and its Services need not wait for the verifier.
    pub fn new(wanted_flows: u32) -> Result<Self> {
        let found = Pinned::read()?;
        let max_flows = found.room_for(wanted_flows)?;
        let is_migration = found.must_migrate(max_flows);
        let log_level = if tracing::enabled!(Level::DEBUG) {
            aya_log::Level::Debug as u8
        } else {
            0
        };
        let (spent, is_preemptible) = ((max_flows / 16).max(1024), u8::from(is_real_time()?));
        let mut loader = loader();
        loader
            .override_global(aya_log::LEVEL, &log_level, true)
            .override_global("IS_PREEMPTIBLE", &is_preemptible, true)
            .map_max_entries("fast", max_flows * 2)
            .map_max_entries("flows", max_flows)
            .map_max_entries("claims", max_flows)
            .map_max_entries("flows_lru", spent)
            .map_max_entries("claims_lru", spent);
        for name in found.to_keep(is_migration) {
            loader.map_pin_path(name, pins::maps().join(name));
        }
        let mut object = loader.load(&lean_object()).context("creating the maps")?;

        let is_needed = |name: &str| match name {
            INGRESS | EGRESS => is_migration || pins::programs().join(INGRESS).exists(),
            PROMOTE => true,
            EXPLAIN | RESEND => false,
            _ => pins::programs().join(name).exists(),
        };
        thread::scope(|scope| {
            let needed = object.programs_mut().filter(|(name, _)| is_needed(name));
            let loads: BTreeMap<_, _> = needed
                .map(|(name, program)| (name, scope.spawn(|| load(program))))
                .collect();
            loads.into_iter().try_for_each(|(name, load)| {
                let outcome = load.join().unwrap_or_else(|_| Err(anyhow!("it panicked")));
                outcome.with_context(|| format!("loading program {name}"))
            })
        })?;
        Ok(Self {
            object,
            wanted_flows,
            found,
            is_migration,
        })
    }

    /// Pins the maps and the programs. Nothing is attached or replaced yet.
    pub fn install(mut self, _: &Lock) -> Result<(Programs, Maps)> {
        // The lock's last holder may have changed the pins since.
        if Pinned::read()? != self.found {
            self = Self::new(self.wanted_flows)?;
        }
        let pin_maps = |folder: &Path| pin_missing_maps(&self.object, folder).map(drop);
        if self.is_migration {
            pins::remove(&pins::programs().join(EXPLAIN))?;
            Migration::begin(&self.found, pin_maps)?;
        } else {
            if self.found.layout.is_none() {
                // What a start that did not finish has left may be of any layout.
                pins::remove_folder(&pins::maps())?;
            }
            pin_maps(&pins::maps())?;
            maps::seal(&pins::maps())?;
        }
        // The object must not keep a map alive that has been outgrown.
        for (name, ..) in GROWING {
            self.object.take_map(name);
        }
        let programs = Programs {
            object: Object(Arc::new(Mutex::new(self.object))),
            classifiers: BTreeMap::new(),
            ids: Vec::new(),
        };
        let loaded = programs.object.loaded_names();
        for name in loaded {
            programs.object.load_and_pin(&name)?;
        }
        let maps = match self.found.layout {
            Some(LAYOUT_VERSION) => Maps::open()?,
            _ => Maps::open_new()?,
        };
        Ok((programs, maps))
    }
}

/// The object without its source lines, unless debug events are on. aya copies the whole list of
/// lines for each function, which takes 13 MiB.
pub(super) fn lean_object() -> Vec<u8> {
    /// Of `.BTF.ext`: the magic number, the version, no flags, and the header's length.
    const START: [u8; 8] = [0x9f, 0xeb, 1, 0, 32, 0, 0, 0];
    const LENGTH_OF_LINES: usize = 5;
    let mut object = OBJECT.to_vec();
    let (words, _) = object.as_chunks_mut::<4>();
    let start = words.windows(2).position(|it| it.as_flattened() == START);
    if let Some(length) = start.and_then(|it| words.get_mut(it + LENGTH_OF_LINES))
        && !tracing::enabled!(Level::DEBUG)
    {
        *length = [0; 4];
    }
    object
}

fn is_real_time() -> Result<bool> {
    Ok(nix::sys::utsname::uname()?
        .version()
        .to_string_lossy()
        .contains("PREEMPT_RT"))
}

/// Returns the paths that were missing.
fn pin_missing_maps(object: &Ebpf, folder: &Path) -> Result<Vec<PathBuf>> {
    pins::create_folder(folder)?;
    let mut missing = Vec::new();
    for name in Maps::NAMES {
        let pin = folder.join(name);
        if let Some(map) = object.map(name).filter(|_| !pin.exists()) {
            map.pin(&pin)
                .with_context(|| format!("pinning {}", pin.display()))?;
            missing.push(pin);
        }
    }
    Ok(missing)
}

/// Is locked while the verifier works, so the programs are attached through handles of their own.
#[derive(Clone)]
struct Object(Arc<Mutex<Ebpf>>);

impl Object {
    fn lock(&self) -> MutexGuard<'_, Ebpf> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn loaded_names(&self) -> Vec<String> {
        let object = self.lock();
        let loaded = object.programs().filter(|(_, it)| it.fd().is_ok());
        loaded.map(|(name, _)| name.to_owned()).collect()
    }

    fn load_and_pin(&self, name: &str) -> Result<PathBuf> {
        let mut object = self.lock();
        let program = object
            .program_mut(name)
            .with_context(|| format!("no program {name}"))?;
        if program.fd().is_err() {
            load(program).with_context(|| format!("loading program {name}"))?;
        }
        let pin = pins::programs().join(name);
        pins::replace(&pin, |draft| Ok(program.pin(draft)?))
            .with_context(|| format!("pinning program {name}"))?;
        Ok(pin)
    }
}

/// Runs the programs that are never attached. One that few nodes need is loaded at its first use.
pub struct Runner(Object, BTreeMap<&'static str, SchedClassifier>);

impl Runner {
    /// `context` is the start of a `struct __sk_buff`.
    pub fn run(&mut self, name: &'static str, frame: &[u8], context: Option<&[u8]>) -> Result<()> {
        let program = match self.1.entry(name) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(SchedClassifier::from_pin(self.0.load_and_pin(name)?)?)
            }
        };
        let options = TestRunOptions {
            data_in: Some(frame),
            ctx_in: context,
            ..TestRunOptions::default()
        };
        let outcome = program.test_run(options).map(drop);
        outcome.with_context(|| format!("running program {name}"))
    }
}

pub struct Programs {
    object: Object,
    classifiers: BTreeMap<String, SchedClassifier>,
    ids: Vec<u32>,
}

impl Programs {
    /// Whether the verifier has passed the two that every node needs.
    pub fn are_verified(&self) -> bool {
        self.object
            .loaded_names()
            .iter()
            .any(|name| name == INGRESS)
    }

    pub fn verify(&mut self) -> Result<()> {
        [EGRESS, INGRESS]
            .into_iter()
            .try_for_each(|name| self.classifier(name).map(drop))
    }

    pub fn classifier(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(match self.classifiers.entry(name.to_owned()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let program = SchedClassifier::from_pin(self.object.load_and_pin(name)?)?;
                self.ids.push(program.info()?.id());
                new.insert(program)
            }
        })
    }

    pub fn xdp(&self) -> Result<ProgramFd> {
        self.object.load_and_pin(XDP)?;
        let object = self.object.lock();
        let program = object.program(XDP).context("no XDP program")?;
        Ok(program.fd()?.try_clone()?)
    }

    /// The kernel's IDs of the TC programs that may be attached.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// A job that loads and pins the program that only the CLI needs.
    pub fn explainer(&self) -> impl FnOnce() -> Result<()> + Send + use<> {
        let object = self.object.clone();
        move || object.load_and_pin(EXPLAIN).map(drop)
    }

    pub fn runner(&self) -> Result<Runner> {
        let promote = SchedClassifier::from_pin(pins::programs().join(PROMOTE))?;
        Ok(Runner(self.object.clone(), [(PROMOTE, promote)].into()))
    }

    /// Pins again what has been unpinned, and returns the paths.
    pub fn repin(&self, maps: &Maps) -> Result<Vec<PathBuf>> {
        if self.object.0.try_lock().is_err() {
            return Ok(Vec::new());
        }
        pins::prepare()?;
        let mut missing = pin_missing_maps(&self.object.lock(), &pins::maps())?;
        missing.extend(maps.repin()?);
        for name in self.object.loaded_names() {
            if !pins::programs().join(&name).exists() {
                missing.push(self.object.load_and_pin(&name)?);
            }
        }
        Ok(missing)
    }

    /// A task that passes the programs' debug events on to the log.
    pub fn debug_events(&mut self) -> Result<impl Future<Output = Result<()>> + use<>> {
        let logger = EbpfLogger::init(&mut self.object.lock())?;
        // SAFETY: The logger owns its ring's descriptor, and never replaces it.
        let registered = unsafe { AsyncFd::register_with_interest(logger, Interest::READABLE) };
        let mut logger = registered.map_err(std::io::Error::from)?;
        Ok(async move {
            loop {
                let mut ready = logger.readable_mut().await?;
                ready.get_inner_mut().flush();
                ready.clear_ready();
            }
        })
    }
}

/// Has the verifier check every program, over maps of their own. Nothing on the node changes.
pub fn try_all() -> Result<Vec<(String, Result<()>)>> {
    let mut object = loader().load(OBJECT).context("creating the maps")?;
    let mut outcomes: Vec<_> = (object.programs_mut())
        .map(|(name, program)| (name.to_owned(), load(program)))
        .collect();
    outcomes.sort_by(|(one, _), (other, _)| one.cmp(other));
    Ok(outcomes)
}

/// Spares the first load the kernel's BTF, which the programs do not need. Call it while the
/// process has one thread.
///
/// aya parses that whenever it makes a loader, unless it cannot open the file. aya 0.15 ends the need
/// for this, but takes Rust 1.98.
pub fn prepare_loader() -> Result<()> {
    let (usual, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, 0, most)?;
    let loader = EbpfLoader::new();
    setrlimit(Resource::RLIMIT_NOFILE, usual, most)?;
    *LEAN_LOADER.lock().unwrap_or_else(PoisonError::into_inner) = Some(loader);
    Ok(())
}

fn loader<'a>() -> EbpfLoader<'a> {
    let lean = LEAN_LOADER
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .take();
    let mut loader: EbpfLoader<'a> = lean.unwrap_or_default();
    // Statistics would follow the verdict in the log.
    loader.btf(None).verifier_log_level(VerifierLogLevel::DEBUG);
    loader
}

fn load(program: &mut Program) -> Result<()> {
    /// The verifier's log runs to megabytes, and its verdict is at the end.
    const LAST_LINES: usize = 12;
    let loaded = match program {
        Program::Xdp(xdp) => xdp.load(),
        other => <&mut SchedClassifier>::try_from(other)?.load(),
    };
    loaded.map_err(|error| match error {
        ProgramError::LoadError {
            io_error,
            verifier_log,
        } => {
            let log = verifier_log.to_string();
            let lines: Vec<_> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
            anyhow!("{io_error}. The verifier ends with:\n{end}")
        }
        other => other.into(),
    })
}

/// Names the capabilities that are missing, where the kernel would only say "not permitted".
pub fn check_capabilities() -> Result<()> {
    let effective = capabilities(None)
        .context("reading the capabilities")?
        .effective;
    let missing: Vec<_> = [
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        (
            "CAP_PERFMON",
            CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN,
        ),
    ]
    .into_iter()
    .filter_map(|(name, any_of)| (!effective.intersects(any_of)).then_some(name))
    .collect();
    ensure!(missing.is_empty(), "the agent lacks {}", missing.join(", "));
    Ok(())
}
