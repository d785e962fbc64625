//! Programs under the tools that check their use of memory.

use sidelane_tests::Rig;

use crate::rig::{assert_accelerated, compile, launched, shell};

#[test]
fn sanitizers_run_accelerated() {
    let rig = Rig::new();
    for flags in ["address", "address -static-libasan", "undefined"] {
        compile(&rig, &format!("-fsanitize={flags} echo.c"));
        // The launcher does not see what `env` goes on to run.
        assert_accelerated(&rig, &format!("{} ./a.out", launched("env")));
    }
}

#[test]
fn address_sanitizer_keeps_the_programs_options_and_finds_its_faults() {
    let rig = Rig::new();
    let source = r#"const char *__asan_default_options(void) { return "exitcode=42"; }
        int main(int count, char **_) { char *bytes = __builtin_malloc(1); return bytes[count]; }"#;
    rig.write("fault.c", source);
    let run = shell(&rig, "cc -fsanitize=address fault.c && ./sidelane run ./a.out");
    assert!(run.status.code() == Some(42) && run.stderr.contains("heap-buffer-overflow"), "{run}");
}

#[test]
fn valgrind_finds_no_fault_of_ours() {
    let rig = Rig::new();
    compile(&rig, "echo.c");
    assert_accelerated(&rig, &launched("valgrind --quiet --leak-check=full --error-exitcode=9 ./a.out"));
}
