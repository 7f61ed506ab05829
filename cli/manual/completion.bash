# Completion for bash, and for zsh after `autoload bashcompinit && bashcompinit`.
# Commands and options come from --help, so they are always those of the retensor in hand.
_retensor() {
    local retensor=${COMP_WORDS[0]} word=${COMP_WORDS[COMP_CWORD]} before=$((COMP_CWORD - 1)) choices
    # Bash makes three words of --option=value.
    if [[ $word == = ]]; then
        word=
    elif [[ ${COMP_WORDS[before]} == = ]]; then
        before=$((before - 1))
    fi

    case ${COMP_WORDS[before]} in
    --to) choices='safetensors torch dcp mindspore npz' ;;
    --dtype) choices='bf16 f16 f32 f64 e4m3fn e5m2' ;;
    --replicas) choices='compare first' ;;
    --rules) choices='@rule_names@' ;;
    *)
        if ((COMP_CWORD == 1)); then
            choices="--help --version $("$retensor" --help 2>/dev/null | awk '/^  retensor/ { print $2 }' | sort -u)"
        elif [[ $word == -* ]]; then
            choices=$("$retensor" "${COMP_WORDS[1]}" --help 2>/dev/null | awk '/^  --/ { print $1 }')
        fi
        ;;
    esac
    # With no match, the shell completes file names.
    COMPREPLY=($(compgen -W "${choices-}" -- "$word"))
}
complete -o default -F _retensor retensor
