# Backend selection and thread settings, for fastact/_runtime.py.

cimport fastact._binding.library as lib

MAX_THREADS = lib.FA_MAX_THREADS


def get_available_isas():
    names = []
    while lib.fa_get_available_isa(len(names)):
        names.append(lib.fa_get_available_isa(len(names)))
    return names


def select_isa(int index):
    lib.fa_select_isa(index)


def get_lookup_count():
    return lib.fa_lookup_count


def init_threads(int quota, int omp_num_threads, int omp_thread_limit):
    lib.fa_init_threads(quota, omp_num_threads, omp_thread_limit)


def set_thread_count(int count):
    lib.fa_set_thread_count(count)


def get_thread_count():
    return lib.fa_get_thread_count()


def has_openmp():
    return lib.fa_has_openmp()
