//! For the targets that need files.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use pi2_runtime::checkpoint::Checkpoint;
use pi2_runtime::model::{Model, Options};
use pi2_runtime::pack::ModelFile;
use pi2_runtime::size::Size;
use pi2_runtime::text::{Message, TextFiles, Tokenizer};
use pi2_sched::io::Backend;

/// A path among the runtime's tests.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/runtime/tests").join(name)
}

/// Writes a file in a folder of this process's own, which `TMPDIR` places.
pub fn write(name: &str, contents: &[u8]) -> PathBuf {
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| tempfile::tempdir().unwrap().keep());
    let path = ROOT.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    // Truncating it first would free its pages.
    let mut file = File::options().write(true).create(true).truncate(false).open(&path).unwrap();
    file.write_all(contents).unwrap();
    file.set_len(contents.len() as u64).unwrap();
    path
}

/// Reads every tensor, which must be as large as its shape and finite.
pub fn read_tensors(checkpoint: &Checkpoint) {
    for name in checkpoint.names().take(100) {
        if let Ok(values) = checkpoint.read(name) {
            assert_eq!(values.len(), checkpoint.shape(name).unwrap().iter().product::<usize>());
            assert!(values.iter().all(|value| value.is_finite()));
        }
        let _ = checkpoint.read_blocks(name, 0..1);
    }
}

/// Runs a pack or a GGUF file for a few tokens, and returns whether that worked.
pub fn run(path: &Path) -> bool {
    static OPTIONS: LazyLock<Options> = LazyLock::new(|| Options { threads: 1, ..Options::new(8) });
    let Ok(file) = ModelFile::open(path, Backend::Buffered) else { return false };
    // The budget counts the fuzzer's own memory too.
    let memory = pi2_runtime::memory::Resident::measure().map(|it| Size(it.peak + (64 << 20)));
    let Ok(mut model) = Model::load(file, Options { memory, ..*OPTIONS }) else {
        return false;
    };
    let _ = model.encode(&[1, 2, 3], None);
    let read = model.feed(&[1, 2, 3, 4, 5], Some(pi2_sched::Path::Prefill)).is_ok();
    model.feed(&[6], Some(pi2_sched::Path::Decode)).is_ok() && read
}

/// Loads a tokenizer and uses it in every way. Its ids must lie within its vocabulary.
pub fn use_tokenizer(files: TextFiles) {
    const TEXT: &str = " It's 10:45,\n\tnaïve <s>ﬁ 日本🙂</s>  e\u{301}";
    let Ok(tokenizer) = Tokenizer::new(files) else { return };
    let chat = [Message::system("s"), Message::user(TEXT), Message::assistant("a")];
    let results =
        [tokenizer.encode_raw(TEXT), tokenizer.encode_plain(TEXT), tokenizer.encode_chat(&chat)];
    for ids in results.into_iter().flatten() {
        assert!(ids.iter().all(|&id| (id as usize) < tokenizer.vocab_size()));
        tokenizer.decode(&ids);
    }
    tokenizer.decode(&[0, 1, 2, 3, 100, u32::MAX]);
}
