/* intel-ipsec-mb and OpenSSL, on the jobs of crates/mbuf-crypto/benches/workloads.
 *
 * Answers each line "ALGORITHM WORKLOAD PATH MILLISECONDS" with nanoseconds per buffer in
 * its best pass, or if no time is given for it, with a checksum of the results. A path is
 * "openssl", or a manager and an interface such as "avx2-burst". The answer is "none" if
 * the processor cannot run that manager.
 */
#define NO_COMPAT_IMB_API_053
#include <intel-ipsec-mb.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { JOBS = 8192, KEYS = 16, INPUTS = 32, STRIDE = 8192 + 192, BURST = 128 };
enum algorithm { HMAC_SHA1, HMAC_SHA256, CBC, CBC_HMAC, GCM, XTS, ALGORITHMS };

static const char *const names[] = {"hmac-sha1", "hmac-sha256", "cbc", "cbc-hmac", "gcm", "xts"};
static const unsigned tag_lens[] = {12, 16, 0, 12, 16, 0};

static enum algorithm algorithm;
static IMB_MGR *manager;
static struct { size_t len, key; } specs[JOBS];
static _Alignas(64) uint8_t inputs[INPUTS][STRIDE], outputs[JOBS][STRIDE], tags[JOBS][16], iv[16];
/* While timing, jobs share a few outputs that stay in the cache. For a checksum each has its own. */
static size_t output_mask;

static struct {
    _Alignas(64) struct gcm_key_data gcm;
    _Alignas(64) uint8_t encrypt[176], decrypt[176];
    uint32_t pads[2][8];
    EVP_CIPHER_CTX *xts;
} keys[KEYS];

static uint32_t xorshift;

static size_t between(size_t least, size_t most) {
    xorshift ^= xorshift << 13;
    xorshift ^= xorshift >> 17;
    xorshift ^= xorshift << 5;
    return least + xorshift % (most - least + 1);
}

static size_t length(size_t workload) {
    size_t percent = between(0, 99);
    switch (workload) {
    case 0: return algorithm == CBC ? 48 : 64;
    case 1: return percent < 66 ? 64 : percent < 87 ? 544 : 1360;
    case 2: return percent < 40 ? between(48, 100) : percent < 60 ? between(101, 1023) : between(1024, 1450);
    case 3: return 2048;
    default: return workload;
    }
}

static void make_jobs(size_t workload) {
    size_t unit = algorithm == CBC || algorithm == CBC_HMAC ? 16 : 1;
    xorshift = 2010;
    for (size_t i = 0; i < JOBS; i++) {
        specs[i].len = (length(workload) + unit - 1) / unit * unit;
        specs[i].key = between(0, KEYS - 1);
    }
}

/* The hash's state after one block: the key with an HMAC pad. */
static void hash_pad(const uint8_t *key, uint8_t pad, uint32_t *state) {
    uint8_t block[64];
    for (size_t i = 0; i < sizeof block; i++) block[i] = key[i] ^ pad;
    if (algorithm == HMAC_SHA256)
        IMB_SHA256_ONE_BLOCK(manager, block, state);
    else
        IMB_SHA1_ONE_BLOCK(manager, block, state);
}

static void make_keys(void) {
    for (size_t i = 0; i < KEYS; i++) {
        if (algorithm == XTS) {
            if (!keys[i].xts) keys[i].xts = EVP_CIPHER_CTX_new();
            EVP_EncryptInit_ex(keys[i].xts, EVP_aes_256_xts(), NULL, inputs[i], NULL);
            continue;
        }
        IMB_AES_KEYEXP_128(manager, inputs[i], keys[i].encrypt, keys[i].decrypt);
        IMB_AES128_GCM_PRE(manager, inputs[i], &keys[i].gcm);
        hash_pad(inputs[i], 0x36, keys[i].pads[0]);
        hash_pad(inputs[i], 0x5c, keys[i].pads[1]);
    }
}

static inline void describe(IMB_JOB *job, size_t i) {
    bool encrypts = algorithm >= CBC;
    job->src = inputs[i % INPUTS];
    job->dst = outputs[i & output_mask];
    job->chain_order = IMB_ORDER_CIPHER_HASH;
    job->cipher_direction = IMB_DIR_ENCRYPT;
    job->cipher_mode = encrypts ? IMB_CIPHER_CBC : IMB_CIPHER_NULL;
    if (encrypts) {
        job->enc_keys = keys[specs[i].key].encrypt;
        job->key_len_in_bytes = 16;
        job->iv = iv;
        job->iv_len_in_bytes = sizeof iv;
        job->cipher_start_src_offset_in_bytes = 0;
        job->msg_len_to_cipher_in_bytes = specs[i].len;
    }
    if (algorithm == CBC) {
        job->hash_alg = IMB_AUTH_NULL;
        return;
    }
    job->hash_alg = algorithm == HMAC_SHA256 ? IMB_AUTH_HMAC_SHA_256 : IMB_AUTH_HMAC_SHA_1;
    job->u.HMAC._hashed_auth_key_xor_ipad = (uint8_t *)keys[specs[i].key].pads[0];
    job->u.HMAC._hashed_auth_key_xor_opad = (uint8_t *)keys[specs[i].key].pads[1];
    /* What is hashed is found from the source, so the ciphertext is an offset from that. */
    job->hash_start_src_offset_in_bytes = encrypts ? (uintptr_t)job->dst - (uintptr_t)job->src : 0;
    job->msg_len_to_hash_in_bytes = specs[i].len;
    job->auth_tag_output = tags[i & output_mask];
    job->auth_tag_output_len_in_bytes = tag_lens[algorithm];
}

static void by_jobs(void) {
    for (size_t i = 0; i < JOBS; i++) {
        describe(IMB_GET_NEXT_JOB(manager), i);
        if (IMB_SUBMIT_JOB_NOCHECK(manager))
            while (IMB_GET_COMPLETED_JOB(manager)) continue;
    }
    while (IMB_FLUSH_JOB(manager)) continue;
}

static void by_bursts(void) {
    static IMB_JOB burst[BURST];
    for (size_t i = 0; i < JOBS; i++) {
        describe(&burst[i % BURST], i);
        if (i % BURST < BURST - 1) continue;
        if (algorithm == CBC)
            IMB_SUBMIT_CIPHER_BURST_NOCHECK(manager, burst, BURST, IMB_CIPHER_CBC, IMB_DIR_ENCRYPT, IMB_KEY_128_BYTES);
        else
            IMB_SUBMIT_HASH_BURST_NOCHECK(manager, burst, BURST, burst[0].hash_alg);
    }
}

static void gcm_directly(void) {
    struct gcm_context_data context;
    for (size_t i = 0; i < JOBS; i++)
        IMB_AES128_GCM_ENC(manager, &keys[specs[i].key].gcm, &context, outputs[i & output_mask],
                           inputs[i % INPUTS], specs[i].len, iv, iv, 8, tags[i & output_mask], 16);
}

static void xts_by_openssl(void) {
    static const uint8_t tweak[16] = {7};
    for (size_t i = 0; i < JOBS; i++) {
        EVP_CIPHER_CTX *context = keys[specs[i].key].xts;
        int written;
        EVP_EncryptInit_ex(context, NULL, NULL, NULL, tweak);
        EVP_EncryptUpdate(context, outputs[i & output_mask], &written, inputs[i % INPUTS], specs[i].len);
    }
}

static uint64_t fnv1a(uint64_t hash, const uint8_t *bytes, size_t len) {
    while (len--) hash = (hash ^ *bytes++) * 0x100000001b3;
    return hash;
}

static uint64_t checksum(void (*pass)(void)) {
    uint64_t sum = 0;
    for (size_t i = 0; i < JOBS; i++) memset(outputs[i], 0, specs[i].len);
    memset(tags, 0, sizeof tags);
    output_mask = JOBS - 1;
    pass();
    for (size_t i = 0; i < JOBS; i++) {
        uint64_t hash = fnv1a(0xcbf29ce484222325, outputs[i], algorithm >= CBC ? specs[i].len : 0);
        sum += fnv1a(hash, tags[i], tag_lens[algorithm]);
    }
    return sum;
}

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static double best_time(void (*pass)(void), unsigned milliseconds) {
    double end = nanoseconds() + milliseconds * 1e6, best = 1e18;
    output_mask = INPUTS - 1;
    for (int passes = 0; passes < 2 || nanoseconds() < end; passes++) {
        double start = nanoseconds();
        pass();
        double taken = nanoseconds() - start;
        if (taken < best) best = taken;
    }
    return best / JOBS;
}

static bool start_manager(const char *path) {
    static const struct { const char *prefix; uint64_t needs; void (*start)(IMB_MGR *); } managers[] = {
        {"sse-", IMB_CPUFLAGS_SSE, init_mb_mgr_sse},
        {"avx2-", IMB_CPUFLAGS_AVX2, init_mb_mgr_avx2},
        {"avx512-", IMB_CPUFLAGS_AVX512, init_mb_mgr_avx512},
    };
    for (size_t i = 0; i < sizeof managers / sizeof *managers; i++) {
        if (strncmp(path, managers[i].prefix, strlen(managers[i].prefix))) continue;
        if (~imb_get_feature_flags() & managers[i].needs) return false;
        managers[i].start(manager);
        return true;
    }
    return false;
}

int main(void) {
    char name[32], path[32];
    size_t workload;
    unsigned milliseconds;

    xorshift = 1;
    for (size_t i = 0; i < INPUTS; i++)
        for (size_t at = 0; at < STRIDE; at++) inputs[i][at] = between(0, 255);
    memset(iv, 0x49, sizeof iv);
    if (!(manager = alloc_mb_mgr(0))) return 1;
    setlinebuf(stdout);

    while (scanf("%31s %zu %31s %u", name, &workload, path, &milliseconds) == 4) {
        for (algorithm = 0; algorithm < ALGORITHMS && strcmp(name, names[algorithm]);) algorithm++;
        if (algorithm == ALGORITHMS || workload > STRIDE) return 1;
        if (algorithm != XTS && !start_manager(path)) {
            puts("none");
            continue;
        }
        void (*pass)(void) = strstr(path, "burst") ? by_bursts : by_jobs;
        if (algorithm >= GCM) pass = algorithm == GCM ? gcm_directly : xts_by_openssl;
        make_jobs(workload);
        make_keys();
        if (milliseconds)
            printf("%f\n", best_time(pass, milliseconds));
        else
            printf("%" PRIu64 "\n", checksum(pass));
    }
    return 0;
}
