/* PyTorch's and NumPy's formats under random damage. That their values are
 * right is tested in Python, against the real loaders. */
#include "retensor/retensor.h"
#include "support/check.h"

#include <stdio.h>
#include <string.h>

/* In torch.save's legacy form, which has no checksum to stop damage early:
 * w = torch.arange(6.).view(2, 3)
 * {"model": OrderedDict(w=w, tied=w, t=w.t()), 3: [Parameter(w[1]), ("a", {1.5})],
 *  "box": Namespace(x=torch.ones(1)), "net": PReLU()}, with the module's hooks left out */
static const char sample[] =
    "\200\4\225\15\0\0\0\0\0\0\0\212\nl\374\234F\371 j\250P\31.\200\4\225\4\0\0\0\0\0\0\0M\351\3."
    "\200\4\225X\0\0\0\0\0\0\0}\224(\214\20protocol_version\224M\351\3\214\15little_endian\224"
    "\210\214\ntype_sizes\224}\224(\214\5short\224K\2\214\3int\224K\4\214\4long\224K\4uu.\200\4"
    "\225\350\14\0\0\0\0\0\0}\224(\214\5model\224\214\13collections\224\214\13OrderedDict\224\223"
    "\224)R\224(\214\1w\224\214\14torch._utils\224\214\22_rebuild_tensor_v2\224\223\224((\214\7st"
    "orage\224\214\5torch\224\214\14FloatStorage\224\223\224\214\01694291900549056\224\214\3cpu"
    "\224K\6Nt\224QK\0K\2K\3\206\224K\3K\1\206\224\211h\4)R\224t\224R\224\214\4tied\224h\25\214\1"
    "t\224h\11((h\nh\15\214\01694291900549056\224h\17K\6Nt\224QK\0K\3K\2\206\224K\1K\3\206\224"
    "\211h\4)R\224t\224R\224uK\3]\224(h\7\214\22_rebuild_parameter\224\223\224h\11((h\nh\15\214"
    "\01694291900549056\224h\17K\6Nt\224QK\3K\3\205\224K\1\205\224\211h\4)R\224t\224R\224\210h\4)"
    "R\224\207\224R\224\214\1a\224\217\224(G\77\370\0\0\0\0\0\0\220\206\224e\214\3box\224\214\10a"
    "rgparse\224\214\11Namespace\224\223\224)\201\224}\224\214\1x\224h\11((h\nh\15\214\0169429190"
    "5216416\224h\17K\1Nt\224QK\0K\1\205\224K\1\205\224\211h\4)R\224t\224R\224sb\214\3net\224("
    "\214\6module\224\214\33torch.nn.modules.activation\224\214\5PReLU\224\223\224\214V/root/.cac"
    "he/retensor/test/lib/python3.11/site-packages/torch/nn/modules/activation.py\224X\270\11\0\0"
    "class PReLU(Module):\n    r\42\42\42Applies the element-wise PReLU function.\n\n    .. math:"
    ":\n        \134text{PReLU}(x) = \134max(0,x) + a * \134min(0,x)\n\n    or\n\n    .. math::\n"
    "        \134text{PReLU}(x) =\n        \134begin{cases}\n        x, & \134text{ if } x \134ge"
    " 0 \134\134\n        ax, & \134text{ otherwise }\n        \134end{cases}\n\n    Here :math:`"
    "a` is a learnable parameter. When called without arguments, `nn.PReLU()` uses a single\n    "
    "parameter :math:`a` across all input channels. If called with `nn.PReLU(nChannels)`,\n    a "
    "separate :math:`a` is used for each input channel.\n\n\n    .. note::\n        weight decay "
    "should not be used when learning :math:`a` for good performance.\n\n    .. note::\n        C"
    "hannel dim is the 2nd dim of input. When input has dims < 2, then there is\n        no chann"
    "el dim and the number of channels = 1.\n\n    Args:\n        num_parameters (int): number of"
    " :math:`a` to learn.\n            Although it takes an int as input, there is only two value"
    "s are legitimate:\n            1, or the number of channels at input. Default: 1\n        in"
    "it (float): the initial value of :math:`a`. Default: 0.25\n\n    Shape:\n        - Input: :m"
    "ath:`( *)` where `*` means, any number of additional\n          dimensions.\n        - Outpu"
    "t: :math:`(*)`, same shape as the input.\n\n    Attributes:\n        weight (Tensor): the le"
    "arnable weights of shape (:attr:`num_parameters`).\n\n    .. image:: ../scripts/activation_i"
    "mages/PReLU.png\n\n    Examples::\n\n        >>> m = nn.PReLU()\n        >>> input = torch.r"
    "andn(2)\n        >>> output = m(input)\n    \42\42\42\n\n    __constants__ = [\42num_paramet"
    "ers\42]\n    num_parameters: int\n\n    def __init__(\n        self, num_parameters: int = 1"
    ", init: float = 0.25, device=None, dtype=None\n    ) -> None:\n        factory_kwargs = {\42"
    "device\42: device, \42dtype\42: dtype}\n        self.num_parameters = num_parameters\n      "
    "  super().__init__()\n        self.init = init\n        self.weight = Parameter(torch.empty("
    "num_parameters, **factory_kwargs))\n        self.reset_parameters()\n\n    def reset_paramet"
    "ers(self) -> None:\n        \42\42\42\n        Resets parameters based on their initializati"
    "on used in ``__init__``.\n        \42\42\42\n        torch.nn.init.constant_(self.weight, se"
    "lf.init)\n\n    def forward(self, input: Tensor) -> Tensor:\n        \42\42\42\n        Runs"
    " the forward pass.\n        \42\42\42\n        return F.prelu(input, self.weight)\n\n    def"
    " extra_repr(self) -> str:\n        \42\42\42\n        Return the extra representation of the"
    " module.\n        \42\42\42\n        return f\42num_parameters={self.num_parameters}\42\n"
    "\224t\224Q)\201\224}\224(\214\16num_parameters\224K\1\214\10training\224\210\214\13_paramete"
    "rs\224}\224\214\6weight\224h!h\11((h\nh\15\214\01694291905216272\224h\17K\1Nt\224QK\0K\1\205"
    "\224K\1\205\224\211h\4)R\224t\224R\224\210h\4)R\224\207\224R\224s\214\10_buffers\224}\224"
    "\214\33_non_persistent_buffers_set\224\217\224\214\10_modules\224}\224\214\4init\224G\77\320"
    "\0\0\0\0\0\0ubu.\200\4\2258\0\0\0\0\0\0\0]\224(\214\01694291900549056\224\214\01694291905216"
    "272\224\214\01694291905216416\224e.\6\0\0\0\0\0\0\0\0\0\0\0\0\0\200\77\0\0\0@\0\0@@\0\0\200@"
    "\0\0\240@\1\0\0\0\0\0\0\0\0\0\200>\1\0\0\0\0\0\0\0\0\0\200\77";

static void write_file(const char *path, const char *bytes, size_t size)
{
    FILE *out = fopen(path, "wb");
    require(out && fwrite(bytes, 1, size, out) == size && fclose(out) == 0);
}

static rt_status convert(const char *from, const char *to, uint32_t flags, size_t *tensor_count)
{
    rt_checkpoint *source;
    rt_convert_opts opts = RT_CONVERT_OPTS_INIT;
    opts.flags = flags | RT_CONVERT_FORCE | RT_CONVERT_NO_SYNC;
    rt_status status = rt_checkpoint_open(from, NULL, &source, &test_error);
    if (status != RT_OK)
        return status;
    *tensor_count = rt_checkpoint_describe(source)->tensor_count;
    status = rt_convert(source, to, &opts, NULL, &test_error);
    rt_checkpoint_close(source);
    return status;
}

static void damage_is_an_error_or_another_checkpoint(void **state)
{
    (void)state;
    const char *path = scratch_path("damaged.pt"), *out = scratch_path("out.pt");
    uint64_t seed = 1;
    size_t passed = 0, rounds = 2000, count;
    for (size_t round = 0; round < rounds; round++) {
        char bytes[sizeof sample - 1];
        memcpy(bytes, sample, sizeof bytes);
        for (uint64_t changes = 1 + random_below(&seed, 2); changes; changes--)
            bytes[random_below(&seed, sizeof bytes)] = sample[random_below(&seed, sizeof bytes)];
        write_file(path, bytes, sizeof bytes);
        if (convert(path, out, RT_CONVERT_DRY_RUN, &count) == RT_OK)
            passed++;
        else
            require(strstr(test_error.message, ".pt: "));
        require(remove(path) == 0);
    }
    require(passed > 0 && passed < rounds);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(damage_is_an_error_or_another_checkpoint),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
