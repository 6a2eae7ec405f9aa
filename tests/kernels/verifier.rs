//! In a guest: takes the BPF object out of the `sluice` binary, and loads each of its programs.

use std::{
    env, fs,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::{
    EbpfLoader, VerifierLogLevel,
    programs::{Program, ProgramError},
};
use nix::{
    sys::signal::{SigHandler, Signal, kill, signal},
    unistd::getpid,
};

/// How long the verifier may work on one program. An emulated CPU is some twenty times slower.
const PATIENCE: Duration = Duration::from_secs(90);
pub const OPTIONS: [&str; 3] = ["PROGRAMS", "PATIENCE", "TRACE"];
const LOG_LINES: usize = 120;
/// The agent turns the programs' debug events on with `-v`, and the verifier then walks more code.
/// So it does under `PREEMPT_RT`, which the second mode also stands for.
const LOG_LEVELS: [(&str, u8); 2] = [("quiet", 0), ("verbose", 4)];

/// Prints the verifier's count for each program, or the end of its log.
///
/// `PROGRAMS=sluice_in/quiet,sluice_xdp` narrows the programs, `PATIENCE` is in seconds, and
/// `TRACE=1` adds the instructions that led to a refusal.
pub fn load_every_program() -> Result<()> {
    let binary = fs::read(lab::sluice_binary()?)?;
    // A copy is aligned.
    let object = embedded_object(&binary)?.to_vec();
    let wanted = env::var("PROGRAMS").unwrap_or_default();
    let patience = env::var("PATIENCE").ok().and_then(|text| text.parse().ok());
    let patience = patience.map_or(PATIENCE, Duration::from_secs);

    let mut log_level = VerifierLogLevel::STATS;
    // aya loads a refused program again for each tenfold growth of its log.
    log_level.set(
        VerifierLogLevel::DEBUG,
        env::var("TRACE").is_ok_and(|text| !text.is_empty()),
    );

    let (mut loaded, mut refused) = (0, Vec::new());
    for (mode, level) in LOG_LEVELS {
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .verifier_log_level(log_level)
            .override_global("AYA_LOG_LEVEL", &level, true)
            .override_global("IS_PREEMPTIBLE", &u8::from(level != 0), true)
            .load(&object)
            .context("creating the maps")?;
        let mut programs: Vec<_> = ebpf.programs_mut().collect();
        programs.sort_by_key(|(name, _)| *name);
        for (name, program) in programs {
            let name = format!("{name}/{mode}");
            if !wanted.split(',').any(|part| name.contains(part)) {
                continue;
            }
            let start = Instant::now();
            match interrupting_every(patience, || load(program))? {
                Ok(count) => {
                    loaded += 1;
                    println!("{name:26}{count:8} instructions {:6.1?}", start.elapsed());
                }
                Err(error) => {
                    println!("{name} does not load, after {:.0?}:", start.elapsed());
                    println!("{error:#}");
                    refused.push(name);
                }
            }
        }
    }
    ensure!(refused.is_empty(), "refused: {}", refused.join(", "));
    ensure!(loaded > 0, "there was no program to load");
    Ok(())
}

fn embedded_object(binary: &[u8]) -> Result<&[u8]> {
    /// 64 bits, little-endian, relocatable, for `EM_BPF`.
    const HEADER: &[u8] = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x01\0\xf7\0";
    let mut starts = (0..binary.len()).step_by(8).map(|start| &binary[start..]);
    let object = starts.find(|rest| rest[0] == HEADER[0] && rest.starts_with(HEADER));
    let object = object.context("the binary holds no BPF object")?;
    // The table of sections comes last.
    let table = usize::from_le_bytes(object[0x28..0x30].try_into()?);
    let sections = u16::from_le_bytes(object[0x3c..0x3e].try_into()?);
    Ok(&object[..table + usize::from(sections) * 64])
}

/// How many instructions the verifier walked.
fn load(program: &mut Program) -> Result<u32> {
    let outcome = match &mut *program {
        Program::SchedClassifier(program) => program.load(),
        Program::Xdp(program) => program.load(),
        other => bail!("this test cannot load a {:?}", other.prog_type()),
    };
    if let Err(ProgramError::LoadError {
        io_error,
        verifier_log,
    }) = &outcome
    {
        let log = verifier_log.to_string();
        let lines: Vec<_> = log.lines().collect();
        let end = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n");
        return Err(match io_error.kind() {
            std::io::ErrorKind::WouldBlock => anyhow!("{end}\nthe verifier was interrupted here"),
            _ => anyhow!("{end}\n{io_error}"),
        });
    }
    outcome?;
    let info = program.info()?;
    ensure!(info.size_jitted() > 0, "it was left to the interpreter");
    let count = info.verified_instruction_count();
    count.context("the kernel gives no count")
}

/// A signal makes the verifier give up with `EAGAIN`, and its log then shows where it was.
fn interrupting_every<T>(period: Duration, work: impl FnOnce() -> T) -> Result<T> {
    extern "C" fn nothing(_: i32) {}
    // SAFETY: The handler does nothing, and no other is replaced.
    unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(nothing)) }?;
    let (_working, done) = mpsc::channel::<()>();
    thread::spawn(move || {
        while done.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
            // It goes to the main thread, and this process exists.
            let _ = kill(getpid(), Signal::SIGUSR1);
        }
    });
    Ok(work())
}
